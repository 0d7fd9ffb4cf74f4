"""Deals batches of rows to the ranks, and keeps what they have finished across restarts."""

import time
from collections.abc import Callable, Iterator, Sized
from typing import TypeVar

from onekernel.data.dataset import Dataset
from onekernel.data.progress import progress
from onekernel.data.threads import spans, thread_count
from onekernel.engine.checkpoints import Checkpoints, NoCheckpoints
from onekernel.engine.world import World

T = TypeVar("T", bound=Sized)

_SECONDS_AT_RISK = 10  # of costly work, which is saved this often
# A job can stop only between two rounds. So costly ones start small, and double until one takes this long.
_FIRST_COSTLY_ROWS = 32  # a thread
_LONG_ROUND_SECONDS = 20


def spread(
    world: World,
    work: Callable[[Dataset], T],
    rows: Dataset | None,
    batch_rows: int,
    label: str,
    checkpoints: NoCheckpoints,
    is_costly: bool = False,
) -> Iterator[T]:
    """Rank 0 has the rows, and gets the results in their order. Every rank must exhaust the iterator.

    A result is a record with an entry for each row. What is saved under `label` serves any number of ranks.
    """
    count, saved = world.broadcast(0 if rows is None else len(rows)), 0
    while saved < count and (earlier := checkpoints.recall(f"{label}-{saved}")):
        saved += sum(map(len, earlier))
        yield from earlier if world.is_root else ()

    first, done, last_save = saved, saved, time.monotonic()
    unsaved: list[T] = []

    def save() -> None:
        nonlocal saved, last_save
        if saved < done:
            checkpoints.save(f"{label}-{saved}", unsaved)
        saved, last_save = done, time.monotonic()
        unsaved.clear()

    # Ranks on unlike nodes would each choose otherwise.
    most = world.broadcast(min(batch_rows, _FIRST_COSTLY_ROWS * thread_count()) if is_costly else batch_rows)
    with progress(label) as report:
        while done < count:
            began, rounds = time.monotonic(), -(-(count - done) // (world.size * most))
            size = -(-(count - done) // rounds)
            hands = [slice(done + hand.start, done + hand.stop) for hand in spans(size, -(-size // world.size))]
            hands += [slice(0)] * (world.size - len(hands))
            batch = world.scatter(None if rows is None else [rows.take(hand) for hand in hands])
            with world.together():
                result = [work(batch)] if len(batch) else []
            results = [item for items in world.gather(result) for item in items]
            done += size
            unsaved += results if isinstance(checkpoints, Checkpoints) else []
            yield from results
            report((done - first) / (count - first))
            if is_costly:
                now = time.monotonic()
                doubled = min(2 * most, batch_rows) if now - began < _LONG_ROUND_SECONDS else most
                most, is_due = world.broadcast((doubled, now - last_save > _SECONDS_AT_RISK))
                if is_due:
                    save()
            checkpoints.pause(save)
