"""SIGUSR1 and SIGTERM as a request to stop, which the job answers between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

stop_requested = threading.Event()


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    numbers = (signal.SIGUSR1, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop_requested.set()) for number in numbers}
    try:
        yield
    finally:
        stop_requested.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
