"""A symmetric matrix on disk: the format of inverse.h5 and of checkpoints (see docs/files.md).

Rank 0 lays out the file with h5py. The tiles are one contiguous dataset, so all ranks then write and
read their own by offset, with no gather and no parallel HDF5.
"""

import errno
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from xxhash import xxh3_64_intdigest

from onekernel.data import storage
from onekernel.data.dataset import Integers
from onekernel.data.threads import thread_each
from onekernel.engine.layout import BLOCK, Grid, block_count
from onekernel.engine.matrix import Matrix
from onekernel.engine.world import World
from onekernel.errors import InputError


def tile_number(order: int, row: int, column: int) -> int:
    """Tiles go down each column of tiles, from the diagonal."""
    return column * block_count(order) - column * (column + 1) // 2 + row


def file_bytes(order: int, dtype: Any) -> int:
    blocks = block_count(order)
    return blocks * (blocks + 1) // 2 * BLOCK**2 * np.dtype(dtype).itemsize


def _lay_out(path: Path, kind: str, matrix: Matrix, attributes: dict[str, Any], ids: list[str]) -> tuple[int, int]:
    """Creates the file, and returns the offsets of its tiles and of their checksums."""
    order = matrix.shape[0]
    count = file_bytes(order, np.uint8) // BLOCK**2
    # Aligned, so that no two nodes write to one page.
    with storage.new_hdf5(path, kind, alignment_threshold=4096, alignment_interval=4096) as file:
        file.attrs.update(order=order, **attributes)
        if ids:
            encoded = np.array([text.encode() for text in ids])
            text_type = h5py.string_dtype(length=encoded.itemsize)
            storage.create_array(file, "ids", encoded.shape, text_type)[:] = encoded.astype(text_type)

        def reserve(name: str, shape: tuple[int, ...], dtype: Any) -> int:
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            return file.create_dataset(name, shape, dtype, dcpl=properties).id.get_offset()

        checksums = reserve("checksums", (count,), np.uint64)
        return reserve("tiles", (count, BLOCK, BLOCK), matrix.dtype), checksums


def _write_at(descriptor: int, array: np.ndarray, offset: int) -> None:
    if os.pwrite(descriptor, array.data, offset) < array.nbytes:
        raise OSError(errno.ENOSPC, "")


class PendingFile:
    """Tiles that all ranks have handed to the operating system. `commit` gives the file its name."""

    def __init__(
        self, world: World, path: Path, kind: str, matrix: Matrix, attributes: dict[str, Any], ids: list[str]
    ) -> None:
        self._world, self._path = world, path
        self._partial = world.from_root(lambda: storage.partial_path(path))
        with self._discarding_on_failure():
            with world.together(), storage.writing(path):
                offsets = _lay_out(self._partial, kind, matrix, attributes, ids) if world.is_root else None
            self._write(matrix, *world.broadcast(offsets))
        flusher = ThreadPoolExecutor(1)  # the disk works while the job goes on
        self._flushed = flusher.submit(storage.flush_to_disk, self._partial)
        flusher.shutdown(wait=False)

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._partial.unlink(missing_ok=True)
            raise

    def _write(self, matrix: Matrix, tiles_offset: int, checksums_offset: int) -> None:
        order, grid = matrix.shape[0], matrix.grid
        checksums = np.zeros(file_bytes(order, np.uint8) // BLOCK**2, np.uint64)
        with self._world.together(), storage.writing(self._path), self._partial.open("r+b") as file:

            def write(place: tuple[int, int]) -> None:
                block = matrix.local[grid.rows.local(place[0]), grid.columns.local(place[1])]
                tile = np.zeros((BLOCK, BLOCK), matrix.dtype)
                tile[: block.shape[0], : block.shape[1]] = np.tril(block) if place[0] == place[1] else block
                number = tile_number(order, *place)
                checksums[number] = xxh3_64_intdigest(tile.data, number)
                _write_at(file.fileno(), tile, tiles_offset + number * tile.nbytes)

            thread_each(write, grid.lower_blocks(order))
        checksums = self._world.combine(checksums)
        with self._world.together(), storage.writing(self._path):
            if self._world.is_root:
                with self._partial.open("r+b") as file:
                    _write_at(file.fileno(), checksums, checksums_offset)

    def commit(self) -> None:
        with self._discarding_on_failure():
            with self._world.together(), storage.writing(self._path):
                self._flushed.result()
            with self._world.together(), storage.writing(self._path):
                if self._world.is_root:
                    self._partial.replace(self._path)


@dataclass(frozen=True)
class TileFile:
    """A stored matrix. Every tile is checked as it is read."""

    path: Path
    attributes: dict[str, Any]
    dtype: np.dtype
    offset: int
    checksums: Integers

    @classmethod
    def open(cls, path: Path, kind: str) -> Self:
        with storage.open_hdf5(path, kind) as file, storage.reading(path):
            tiles = file["tiles"]
            if (offset := tiles.id.get_offset()) is None:
                raise OSError("its tiles have been compressed or chunked")
            return cls(path, dict(file.attrs), tiles.dtype, offset, file["checksums"][...])

    @property
    def order(self) -> int:
        return int(self.attributes["order"])

    def read(self, row: int, column: int, count: int = 1) -> np.ndarray:
        """`count` tiles from this one downwards, as one block of the lower triangle."""
        first = tile_number(self.order, row, column)
        tiles = np.empty((count, BLOCK, BLOCK), self.dtype)
        with storage.reading(self.path), self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + first * tiles[0].nbytes)
            file.readinto(tiles.data)
        for number, tile in enumerate(tiles, first):
            if xxh3_64_intdigest(tile.data, number) != self.checksums[number]:
                raise InputError(f"{self.path} is damaged: tile {number} fails its checksum.")
        return tiles.reshape(-1, BLOCK)[: self.order - row * BLOCK, : self.order - column * BLOCK]

    def load(self, world: World) -> Matrix:
        grid = Grid.of(world.size, world.rank)
        matrix = Matrix(grid, self.order, self.order, self.dtype)

        def load_tile(place: tuple[int, int]) -> None:
            matrix.local[grid.rows.local(place[0]), grid.columns.local(place[1])] = self.read(*place)

        with world.together():
            thread_each(load_tile, grid.lower_blocks(self.order))
        return matrix
