"""The command line under torchrun: only rank 0 prints."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from layersim.cli.output import print_error
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.torchrun import Launch

MULTI_RANK_COMMANDS = ("run", "sweep", "calibrate")


def run_as_rank(launch: Launch, app: Callable[[], object], commands: Collection[str]) -> None:
    from layersim.step.ranks.joining import joined

    arguments, stderr, code = sys.argv[1:], sys.stderr, None
    command = next((argument for argument in arguments if not argument.startswith("-")), None)
    with joined(launch, lambda reason: print_error(reason, stderr)) as team, ExitStack() as silence:
        if launch.size > 1 and command in commands and command not in MULTI_RANK_COMMANDS:
            raise LayersimError(
                f"`{command}` does not use several ranks, and would run {launch.size} times; run it without torchrun, "
                f"which is for {listing(MULTI_RANK_COMMANDS, 'and')}"
            )
        if (leaders := team.gather(arguments)[0]) != arguments:
            raise LayersimError(f"its arguments differ from rank 0's ({' '.join(leaders)}); give every node the same")
        if not team.leads:
            nowhere = silence.enter_context(open(os.devnull, "w"))
            silence.enter_context(redirect_stdout(nowhere))
            silence.enter_context(redirect_stderr(nowhere))
        try:
            app()
        except SystemExit as ending:
            code = ending.code
    sys.exit(code if team.leads else 0)
