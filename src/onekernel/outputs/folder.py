"""The output folder, which goes from one whole set of results to the next.

New files are staged in a private folder. Once all are on disk, a journal lists them, and they take their places.
If that is cut short, the next command to open the folder completes it.
"""

import json
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from onekernel.data import storage
from onekernel.data.ownership import check_writable, is_taken, refuse_foreign, refuse_inputs
from onekernel.errors import InputError
from onekernel.outputs.claim import claiming, live_claim
from onekernel.outputs.ledger import PRIVATE, Ledger, entry_for, is_run_file

_MODEL, _PREPARED, _CHECKPOINTS = "model.h5", "prepared.h5", "checkpoint"
_STAGE, _JOURNAL, _PIECES = f"{PRIVATE}/stage", f"{PRIVATE}/journal.json", f"{PRIVATE}/pieces"
_PARTIAL = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(storage.PARTIAL_SUFFIX)}")
_SWITCH_SECONDS = 2  # that a reader allows another job for its switch


def inverse_name(index: int = 0) -> str:
    return f"inverse-{index + 1}.h5" if index else "inverse.h5"


def _is_work(name: str) -> bool:
    """Whether a file is a step on the way to results."""
    return name == _PREPARED or name.startswith(f"{_CHECKPOINTS}/")


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def prepared(self) -> Path:
        return self.path / _PREPARED

    @property
    def model(self) -> Path:
        return self.path / _MODEL

    @property
    def checkpoints(self) -> Path:
        return self.path / _CHECKPOINTS

    def inverse(self, index: int = 0) -> Path:
        return self.path / inverse_name(index)

    def live_claim(self) -> Path | None:
        return live_claim(self.path)

    def finished_model(self) -> Path:
        """The way in for commands that only read. Call it before claiming the folder."""
        journal, patience = self.path / _JOURNAL, time.monotonic() + _SWITCH_SECONDS
        while journal.exists() and self.live_claim() and time.monotonic() < patience:
            time.sleep(0.05)
        if journal.exists():
            with self.claimed():
                pass
        if not self.model.exists():
            state = "its run has not finished" if self.prepared.exists() else "it is not the output folder of a run"
            raise InputError(f"{self.path} has no model.h5: {state}.")
        return self.model

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other jobs out, and sees to what a killed one left. All the methods below need it."""
        with claiming(self.path):
            self._switch()
            for folder in (self.path, self.checkpoints, self.path / PRIVATE):
                for leftover in folder.glob(f".*{storage.PARTIAL_SUFFIX}"):
                    if (match := _PARTIAL.fullmatch(leftover.name)) and (folder != self.path or is_run_file(match[1])):
                        leftover.unlink(missing_ok=True)
            try:
                yield
            finally:
                self._remove_if_empty(_PIECES, PRIVATE)

    def check(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Refuses, ahead of the work, to write these files where they would destroy an input or a foreign file."""
        ledger, paths = Ledger.read(self.path), {name: self.path / name for name in names}
        refuse_inputs(paths.values(), inputs)
        folders = {path.parent for path in paths.values() if is_taken(path.parent)}
        foreign = [path for name, path in paths.items() if is_taken(path) and not ledger.owns(self.path, name)]
        refuse_foreign(foreign + [folder for folder in folders if not folder.is_dir()])
        for folder in folders:
            check_writable(folder / "trial")

    def check_run(self, names: Iterable[str], inputs: Iterable[Path]) -> None:
        """`check` for a run with these results, which also uses checkpoint/ and removes all earlier results."""
        checkpoints = (f"{_CHECKPOINTS}/{path.name}" for path in self.checkpoints.glob("*.h5"))
        work = (_PREPARED, f"{_CHECKPOINTS}/{inverse_name()}", *checkpoints)
        self.check(dict.fromkeys([*names, *work, *Ledger.read(self.path).owned(self.path)]), inputs)

    def pieces(self, job: str) -> Path:
        """A folder for this job's restartable work before prepared.h5 exists. Another job's pieces go."""
        own = self.path / _PIECES / job
        with storage.writing(own):
            own.mkdir(parents=True, exist_ok=True)
            for other in set(own.parent.iterdir()) - {own}:
                shutil.rmtree(other)
        return own

    @contextmanager
    def preparing(self, fingerprint: str) -> Iterator[Path]:
        """Gives the path for a new job's prepared.h5. Earlier checkpoints go, and the results stay."""
        with self._staging() as stage:
            yield stage / _PREPARED
            self._make_way(fingerprint)
        shutil.rmtree(self.path / _PIECES, ignore_errors=True)

    def expect(self, fingerprint: str) -> None:
        """As `preparing`, for a job that will prepare itself later."""
        with self._staging():
            self._make_way(fingerprint)

    def _make_way(self, fingerprint: str) -> None:
        ledger = replace(Ledger.read(self.path), under_way=fingerprint)
        self._commit(ledger, self._staged(), filter(_is_work, ledger.owned(self.path)))

    def is_under_way(self, fingerprint: str) -> bool:
        """Whether this job was admitted to replace the model, and has yet to do so."""
        return Ledger.read(self.path).under_way == fingerprint

    def holds_long_work(self) -> bool:
        has_inverse = self.inverse().exists() and not self.model.exists()  # as release 0.1 left a stopped run
        return has_inverse or any(any(self.checkpoints.glob(name)) for name in ("*-matrix.h5", "inverse*.h5"))

    def pending_inverse(self, index: int = 0) -> Path:
        """Where a run writes an inverse, which waits there, across restarts, for `finishing`."""
        with storage.writing(self.checkpoints):
            self.checkpoints.mkdir(exist_ok=True)
        return self.checkpoints / inverse_name(index)

    def clear_checkpoints(self) -> None:
        for name in filter(_is_work, Ledger.read(self.path).owned(self.path)):
            if name != _PREPARED:
                (self.path / name).unlink()
        self._remove_if_empty(_CHECKPOINTS)

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Gives a folder for a run's results. With its pending inverses, they replace all earlier results."""
        with self._staging() as stage:
            yield stage
            ledger = Ledger.read(self.path)
            owned = ledger.owned(self.path)
            inverses = {Path(name).name: name for name in owned if name.startswith(f"{_CHECKPOINTS}/inverse")}
            obsolete = set(owned) - {_PREPARED, *inverses.values()}
            self._commit(ledger, self._staged() | inverses, obsolete)

    @contextmanager
    def updating(self, obsolete: Iterable[str] = ()) -> Iterator[Path]:
        """Gives a folder for new versions of some files. Those named `obsolete` go too, if they are onekernel's."""
        with self._staging() as stage:
            yield stage
            self._commit(Ledger.read(self.path), self._staged(), obsolete)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        stage = self.path / _STAGE
        with storage.writing(stage):
            stage.mkdir(parents=True)
        try:
            yield stage
        finally:
            self._switch()

    def _staged(self) -> dict[str, str]:
        stage = self.path / _STAGE
        # NFS keeps a deleted file that is still open, under a hidden name.
        names = (path.relative_to(stage).as_posix() for path in stage.rglob("[!.]*") if path.is_file())
        return {name: f"{_STAGE}/{name}" for name in names}

    def _commit(self, ledger: Ledger, sources: dict[str, str], obsolete: Iterable[str]) -> None:
        """Writes the journal, which is the point of no return."""
        self.check(sources)  # again, as the work may have taken hours
        obsolete = sorted(set(obsolete) - set(sources))
        files = {name: entry for name, entry in ledger.files.items() if name not in obsolete}
        for name, source in sources.items():
            if not is_run_file(name):
                raise ValueError(f"{name} is missing from the ledger's names.")
            with storage.writing(self.path / name):
                storage.flush_to_disk(self.path / source)
            files[name] = entry_for(self.path / source)
        # An earlier --force did not speak of the model that comes now.
        after = Ledger(files, None if _MODEL in sources else ledger.under_way)
        journal = {"sources": sources, "obsolete": obsolete, "before": asdict(ledger), "after": asdict(after)}
        with storage.replacing(self.path / _JOURNAL) as partial:
            partial.write_text(json.dumps(journal))

    def _switch(self) -> None:
        """Carries out what is left of the journal, and drops a stage that has none.

        All that describes the old model goes before it does, and all that describes the new one comes after
        it. So a file may be absent for an instant, but never disagrees with model.h5.
        """
        if (path := self.path / _JOURNAL).exists():
            with storage.reading(path):
                journal = json.loads(path.read_bytes())
            sources = {
                name: self.path / source
                for name, source in journal["sources"].items()
                if is_run_file(name) and source in (f"{_STAGE}/{name}", f"{_CHECKPOINTS}/{name}")
            }
            waiting = [name for name, source in sources.items() if source.exists()]
            before, has_model = Ledger(**journal["before"]), self.model.exists()
            own = [name for name in (*waiting, *journal["obsolete"]) if before.owns(self.path, name)]
            refuse_foreign([self.path / name for name in waiting if name not in own and is_taken(self.path / name)])
            with storage.writing(self.path):
                for name in own:
                    if name != _MODEL:
                        (self.path / name).unlink()
                # A first model comes last, as the sign that the run has finished.
                for name in sorted(waiting, key=lambda name: (name == _MODEL) != has_model):
                    (self.path / name).parent.mkdir(exist_ok=True)
                    shutil.move(sources[name], self.path / name)
                Ledger(**journal["after"]).write(self.path)
                self._remove_if_empty(_CHECKPOINTS)
                path.unlink()
        shutil.rmtree(self.path / _STAGE, ignore_errors=True)

    def _remove_if_empty(self, *folders: str) -> None:
        for folder in folders:
            with suppress(OSError):
                (self.path / folder).rmdir()
