"""The command line. Each command imports what it needs when it runs."""

import logging
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from onekernel.cli.parser import build_parser
from onekernel.engine.signals import stopping_on_signals
from onekernel.errors import OnekernelError, Stopped


def _explain(error: BaseException, rank: int | None) -> None:
    where = "" if rank is None else f" on rank {rank}"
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


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # From the first moment, as the default action of SIGUSR1 is to kill.
    with stopping_on_signals() if options.command == "run" else nullcontext():
        from onekernel.cli import handlers
        from onekernel.engine.world import World, join_world, launch

        try:
            world = join_world()
        except OnekernelError as error:
            if launch()[1] == 0:
                _explain(error, None)
            else:
                time.sleep(3)  # a launcher kills all ranks when one exits, and the first has yet to speak
            return error.exit_status

        log = logging.getLogger("onekernel")
        log.handlers = [logging.StreamHandler(sys.stderr)]
        log.setLevel(logging.INFO if world.is_root else logging.CRITICAL)
        try:
            text = getattr(handlers, options.command.replace("-", "_"))(options, world)
        except (Exception, KeyboardInterrupt) as error:
            status = error.exit_status if isinstance(error, OnekernelError) else 1
            rank = None if type(world) is World else world.rank
            world.fail(status, lambda error=error: _explain(error, rank))  # type: ignore[misc]
            return status
    if text and world.is_root:
        print(text.rstrip("\n"))
    return 0
