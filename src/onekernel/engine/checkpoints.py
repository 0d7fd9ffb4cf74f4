"""Saving a job's state at intervals, on a signal and ahead of the wall time, and picking it up again."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onekernel.data import storage
from onekernel.data.progress import Stopwatch, log
from onekernel.engine.matrix import Matrix
from onekernel.engine.signals import stop_requested
from onekernel.engine.tile_file import PendingFile, TileFile, file_bytes
from onekernel.engine.world import World
from onekernel.errors import InputError, Stopped

T = TypeVar("T")

KIND = "checkpoint"
_SPARE_SECONDS = 10  # to leave, after the checkpoint is written


def writing_seconds(size: int, nodes: int) -> float:
    """A cautious guess, for use until a checkpoint has been timed."""
    return size / (250e6 * min(nodes, 20))


def default_interval(seconds_to_write: float) -> float:
    """Long enough for checkpoints to cost at most 2% of the time."""
    return max(900, 50 * seconds_to_write)


def _deadline() -> float:
    for name in ("ONEKERNEL_DEADLINE", "SLURM_JOB_END_TIME"):
        if text := os.environ.get(name):
            if not text.replace(".", "", 1).isdecimal():
                raise InputError(f"{name} must be a Unix time, not '{text}'.")
            return float(text)
    return np.inf


class NoCheckpoints:
    """For work that is not resumed."""

    def remember(self, name: str, work: Callable[[], T], types: Iterable[type] = ()) -> T:
        """What an earlier attempt saved under this name, or else the result of `work`, which is saved."""
        if (result := self.recall(name, types)) is None:
            self.save(name, result := work())
        return result

    def recall(self, name: str, types: Iterable[type] = ()) -> Any:
        return None

    def require(self, name: str, types: Iterable[type] = ()) -> Any:
        if (record := self.recall(name, types)) is None:
            raise InputError(f"The checkpoint lacks {name}.h5. Delete its folder to start this job again.")
        return record

    def save(self, name: str, record: object) -> None:
        pass

    def restore(self, name: str) -> tuple[Matrix, str, int] | None:
        """A saved matrix, the sweep that it was in, and its finished columns."""
        return None

    def forget_matrix(self, name: str) -> None:
        pass

    def pause(self, save: Callable[[], None] = lambda: None, size: int = 0) -> None:
        """Between two steps: calls `save`, which writes `size` bytes, if it is time to; may raise Stopped."""

    def pause_with(self, name: str, matrix: Matrix, sweep: str, done: int) -> None:
        pass

    def defer(self, finish: Callable[[], None]) -> None:
        """Has `finish` called before the next checkpoint, or at the next `settle`."""
        finish()

    def settle(self) -> None:
        pass


class Checkpoints(NoCheckpoints):
    def __init__(self, world: World, folder: Path, token: str, every: float | None, stopwatch: Stopwatch) -> None:
        """`token` names the prepared job: files with another are never used."""
        self._world, self._folder, self._token, self._every = world, folder, token, every
        self._stopwatch = stopwatch
        self._deadline = world.from_root(_deadline)
        self._deferred: list[Callable[[], None]] = []
        self._last_pause = self._last_save = time.time()
        self._longest_step = 0.0
        self._saved_matrix: tuple[str, str, int] | None = None
        self._seconds_a_byte = writing_seconds(1, world.nodes)

    def _read(self, path: Path, read: Callable[[], tuple[str, T]]) -> T | None:
        if not path.exists():
            return None
        with self.advising():
            token, content = read()
            if token != self._token:
                raise InputError(f"{path} belongs to another job.")
        return content

    @contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{error} Delete {self._folder} to start this job again.") from error

    def recall(self, name: str, types: Iterable[type] = ()) -> Any:
        path = self._folder / f"{name}.h5"
        return self._world.from_root(lambda: self._read(path, lambda: storage.load(path, KIND, types)))

    def save(self, name: str, record: object) -> None:
        self._world.on_root(lambda: storage.save(self._place(f"{name}.h5"), KIND, [self._token, record]))

    def _place(self, name: str) -> Path:
        with storage.writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        return self._folder / name

    def restore(self, name: str) -> tuple[Matrix, str, int] | None:
        path = self._folder / f"{name}-matrix.h5"

        def read() -> tuple[str, TileFile]:
            file = TileFile.open(path, KIND)
            return file.attributes["token"].decode(), file

        if (file := self._world.from_root(lambda: self._read(path, read))) is None:
            return None
        sweep, done = file.attributes["sweep"].decode(), int(file.attributes["done"])
        self._saved_matrix = name, sweep, done
        log.info("Resuming the %s from column %s of %s.", sweep, f"{done:,}", f"{file.order:,}")
        with self._stopwatch.stage("checkpoints"), self.advising():
            return file.load(self._world), sweep, done

    def forget_matrix(self, name: str) -> None:
        self._world.on_root(lambda: (self._folder / f"{name}-matrix.h5").unlink(missing_ok=True))

    def pause(self, save: Callable[[], None] = lambda: None, size: int = 0) -> None:
        now = time.time()
        self._longest_step = max(0.9 * self._longest_step, now - self._last_pause)
        writing = size * self._seconds_a_byte
        late = now + 1.5 * (self._longest_step + writing) + _SPARE_SECONDS > self._deadline
        due = now - self._last_save >= (default_interval(writing) if self._every is None else self._every)
        signalled, late, due = self._world.combine(np.array([stop_requested.is_set(), late, due], int), "MAX")
        if signalled or late or due:
            with self._stopwatch.stage("checkpoints"):
                self.settle()
                save()
            self._last_save = time.time()
        if signalled or late:
            cause = "on a signal" if signalled else "ahead of the wall time"
            raise Stopped(f"Stopped {cause}, with a checkpoint. The same command resumes the job.")
        self._last_pause = time.time()

    def pause_with(self, name: str, matrix: Matrix, sweep: str, done: int) -> None:
        def save() -> None:
            if self._saved_matrix == (name, sweep, done):  # as during a solve
                return
            path = self._world.from_root(lambda: self._place(f"{name}-matrix.h5"))
            attributes = {"token": np.bytes_(self._token), "sweep": np.bytes_(sweep), "done": done}
            start = time.time()
            PendingFile(self._world, path, KIND, matrix, attributes, []).commit()
            self._seconds_a_byte = (time.time() - start) / size
            self._saved_matrix = name, sweep, done

        size = file_bytes(matrix.shape[0], matrix.dtype)
        self.pause(save, size)

    def defer(self, finish: Callable[[], None]) -> None:
        self._deferred.append(finish)

    def settle(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()
