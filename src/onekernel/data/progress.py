"""What users see while they wait, and how long each stage took."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("onekernel")

_SECONDS_BETWEEN_LINES = 10


class Stopwatch:
    """Adds up seconds by stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        self.seconds[name] = self.seconds.get(name, 0) + elapsed
        if elapsed >= 0.5:
            log.info("%s: %.1f s", name, elapsed)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """A function that takes the fraction done, and shows the time left: a bar on a terminal, or else lines."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        layout = "{desc}: {percentage:3.0f}% |{bar}| {remaining} left"
        with tqdm(desc=label, total=1.0, bar_format=layout, leave=False, delay=0.3, smoothing=0) as bar:
            yield lambda fraction: bar.update(min(fraction, 1) - bar.n)
        return

    start = time.monotonic()
    next_line = start + 2

    def report(fraction: float) -> None:
        nonlocal next_line
        now = time.monotonic()
        if now >= next_line and 0 < fraction < 1:
            left = timedelta(seconds=round((now - start) * (1 - fraction) / fraction))
            log.info("%s: %.0f%%, %s left", label, 100 * fraction, left)
            next_line = now + max(_SECONDS_BETWEEN_LINES, (now - start) / fraction / 50)

    yield report
