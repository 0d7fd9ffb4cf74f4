"""The command line. Each command imports what it needs when it runs."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext

from onekernel.cli.parser import build_parser
from onekernel.engine.launchers import OVERRIDE, Launch, launch
from onekernel.engine.signals import stopping_on_signals
from onekernel.errors import OnekernelError

_SECONDS_FOR_RANK_ZERO = 3  # a launcher kills all ranks when one exits, and the first has yet to speak


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # From the first moment, as the default action of SIGUSR1 is to kill.
    with stopping_on_signals() if options.command == "run" else nullcontext():
        from onekernel.cli import handlers
        from onekernel.engine.world import World, exit_status, join_world

        claimed = Launch()
        try:
            claimed = launch()
            if options.serial and claimed.rank > 0:
                return 0
            world = World() if options.serial else join_world()
        except OnekernelError as error:
            if claimed.rank == 0:
                World().explain(error)
            else:
                time.sleep(_SECONDS_FOR_RANK_ZERO)
            return error.exit_status

        log = logging.getLogger("onekernel")
        log.handlers = [logging.StreamHandler(sys.stderr)]
        log.setLevel(logging.INFO if world.is_root else logging.CRITICAL)
        if options.serial and claimed.size > 1:
            log.info("This command needs one process, so only rank 0 runs it. With %s=no, each would.", OVERRIDE)
        try:
            with world.guarded(explain=True):
                text = getattr(handlers, options.command.replace("-", "_"))(options, world)
        except (Exception, KeyboardInterrupt) as error:
            return exit_status(error)
    if text and world.is_root:
        print(text.rstrip("\n"))
    return 0
