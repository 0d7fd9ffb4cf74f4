"""The processes of a job. One process alone is a world too, and needs no MPI library."""

import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

from onekernel.data.threads import thread_count, usable_cores, use_threads
from onekernel.engine.launchers import OPEN_MPI, OVERRIDE, launch
from onekernel.errors import InputError, OnekernelError, Stopped

T = TypeVar("T")
R = TypeVar("R")


def exit_status(error: BaseException) -> int:
    return error.exit_status if isinstance(error, OnekernelError) else 1


class World:
    """One process. Every method is collective: all ranks call it, in the same order."""

    rank = 0
    size = 1
    nodes = 1
    ranks_on_node = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def scatter(self, values: Sequence[T] | None) -> T:
        """This rank's item of rank 0's list."""
        assert values is not None
        return values[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        return [value]

    def exchange(self, values: Sequence[T]) -> list[T]:
        """What each rank's list has for this rank."""
        return list(values)

    def combine(self, array: np.ndarray, operation: str = "SUM") -> np.ndarray:
        """The elementwise SUM, MIN or MAX over ranks, which may overwrite `array`."""
        return array

    def sum_on_node(self, value: float) -> float:
        return value

    def _first_failure(self, failure: OnekernelError | None) -> OnekernelError | None:
        """That of the lowest rank that has one."""
        return failure

    @contextmanager
    def together(self) -> Iterator[None]:
        """Local work, whose expected failure on any rank is raised on all."""
        failure = None
        try:
            yield
        except OnekernelError as error:
            failure = error
        if failure := self._first_failure(failure):
            raise failure

    def on_root(self, work: Callable[[], T]) -> T | None:
        """The result of serial work on rank 0. The other ranks wait, and get None."""
        with self.together():
            return work() if self.is_root else None

    def given(self, value: T | None, work: Callable[[T], R]) -> R | None:
        """`on_root`, for work on a value that only rank 0 has."""
        return self.on_root(lambda: None if value is None else work(value))

    def from_root(self, work: Callable[[], T]) -> T:
        """The result of serial work on rank 0, on every rank."""
        return self.broadcast(self.on_root(work))

    @contextmanager
    def guarded(self, explain: bool = False) -> Iterator[None]:
        """Around a whole command, so that no rank waits for ever for one that has failed.

        A failure that all ranks meet is raised on all, and with `explain` rank 0 prints it first.
        Any other is printed by one rank, and ends the job.
        """
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._fail(error, explain)
            raise

    def _fail(self, error: BaseException, explain: bool) -> None:
        if explain:
            self.explain(error)

    def explain(self, error: BaseException) -> None:
        """Prints a failure for the user. It is not collective."""
        where = f" on rank {self.rank}" if self.size > 1 else ""
        match error:
            case Stopped():
                message = str(error)
            case OnekernelError():
                message = f"error: {error}"
            case MemoryError():
                message = f"error: out of memory{where}: {error}. `onekernel plan` tells what a job needs."
            case KeyboardInterrupt():
                message = "interrupted"
            case _:
                message = f"unexpected error{where}:\n{''.join(traceback.format_exception(error))}"
        print(f"onekernel: {message}", file=sys.stderr, flush=True)


def import_mpi() -> Any:
    """mpi4py's MPI, not started yet. Raises ImportError or RuntimeError where there is none."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    return MPI


class MpiWorld(World):
    _SENT_WHOLE = 1 << 15  # bytes
    _PATIENCE_SECONDS = 2
    _FORWARDING_SECONDS = 1  # on an abort, launchers drop the output that they have yet to forward

    def __init__(self) -> None:
        MPI = import_mpi()
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_FUNNELED)
        self._mpi = MPI
        self._comm = MPI.COMM_WORLD
        self._failures = self._comm.Dup()
        self._node = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size, self.ranks_on_node = self._comm.rank, self._comm.size, self._node.size
        self.nodes = self._comm.allreduce(int(self._node.rank == 0))
        node_cores = set().union(*self._node.allgather(usable_cores()))
        use_threads(max(1, min(thread_count(), len(node_cores) // self.ranks_on_node)))

    def broadcast(self, value: Any) -> Any:
        """A large value is dealt out in pieces, which the ranks pass on.

        At some rank counts, such as 36, Open MPI's own broadcast has rank 0 send the whole to each.
        """
        whole = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.is_root else b""
        length, small = self._comm.bcast((len(whole), whole if len(whole) <= self._SENT_WHOLE else None))
        if small is not None:
            return value if self.is_root else pickle.loads(small)
        pieces = np.zeros((self.size, -(-length // self.size)), np.uint8)
        pieces.ravel()[: len(whole)] = np.frombuffer(whole, np.uint8)
        self._comm.Scatter(pieces, self._mpi.IN_PLACE if self.is_root else pieces[self.rank])
        self._comm.Allgather(self._mpi.IN_PLACE, pieces)
        return value if self.is_root else pickle.loads(pieces.data)

    def scatter(self, values: Sequence[T] | None) -> T:
        from mpi4py.util.pkl5 import Intracomm

        return Intracomm(self._comm).scatter(values)  # unlike the plain one, not limited to 2 GiB

    def gather(self, value: T) -> list[T]:
        return self._comm.gather(value) or []

    def exchange(self, values: Sequence[T]) -> list[T]:
        return self._comm.alltoall(values)

    def combine(self, array: np.ndarray, operation: str = "SUM") -> np.ndarray:
        array = np.ascontiguousarray(array)
        self._comm.Allreduce(self._mpi.IN_PLACE, array, getattr(self._mpi, operation))
        return array

    def sum_on_node(self, value: float) -> float:
        return self._node.allreduce(value)

    @staticmethod
    def _completes(request: Any, patience: float) -> bool:
        """A wait that sleeps, where MPI's own would keep a core busy."""
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > patience:
                return False
            time.sleep(min(waited / 20, 0.005))
        return True

    def _first_failure(self, failure: OnekernelError | None) -> OnekernelError | None:
        first = np.array([self.size if failure is None else self.rank])
        self._completes(self._comm.Iallreduce(self._mpi.IN_PLACE, first, self._mpi.MIN), np.inf)
        return None if first[0] == self.size else self._comm.bcast(failure, first[0])

    def _fail(self, error: BaseException, explain: bool) -> None:
        # Higher ranks wait longer, so that the lowest one that failed is the one to speak.
        all_failed = self._completes(self._failures.Ibarrier(), self._PATIENCE_SECONDS + 0.4 * np.log2(1 + self.rank))
        if self._failures.Iprobe():  # another rank has spoken, and is about to end the job
            time.sleep(5 * self._FORWARDING_SECONDS)
        elif all_failed:
            if explain and self.is_root:
                self.explain(error)
            self._failures.Barrier()
            return
        else:
            for rank in set(range(self.size)) - {self.rank}:
                self._failures.Isend(b"", rank).Free()
            self.explain(error)
            time.sleep(self._FORWARDING_SECONDS)
        self._comm.Abort(exit_status(error))


@cache
def join_world() -> World:
    """The world that this process was launched in."""
    if not (claimed := launch()).needs_mpi:
        return World()
    launcher, alone = claimed.launcher or "a launcher", f"To run as one process all the same, set {OVERRIDE}=no."
    try:
        import scalapack4py  # noqa: F401

        vendor = import_mpi().get_vendor()[0]
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"Started by {launcher}, but MPI cannot be loaded ({error}). "
            f"Install onekernel's `mpi` extra and an MPI library. {alone}"
        ) from error
    # Under Open MPI's launcher another MPI may abort as it starts. Otherwise each rank thinks itself alone.
    foreign = launcher == OPEN_MPI and vendor != "Open MPI"
    if foreign or (world := MpiWorld()).size < max(claimed.size, claimed.rank + 1):
        raise InputError(
            f"The ranks were started by {launcher}, and mpi4py loads {vendor}: they belong to different MPIs. "
            f"Use {vendor}'s own launcher (with srun, a matching --mpi= plugin), or build mpi4py against the "
            f"launcher's MPI. {alone}"
        )
    return world if world.size > 1 else World()
