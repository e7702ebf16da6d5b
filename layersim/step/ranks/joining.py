"""Makes this process one rank of a torchrun job. Without this, the API works alone, under torchrun too."""

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from layersim.measure.ranks.group import connect
from layersim.measure.ranks.team import CLOSE_S, TEAM, Team
from layersim.measure.ranks.watch import Watchdog
from layersim.spec.errors import LayersimError
from layersim.spec.request.torchrun import Launch


@contextmanager
def joined(launch: Launch, tell: Callable[[str], None]) -> Iterator[Team]:
    """A failure on any rank ends every rank's process with code 2, after one on each node has called `tell`."""

    def end(reason: str | None) -> NoReturn:
        try:
            if reason:
                tell(reason)
            # This runs in a thread, because a store whose node has vanished never answers.
            closing = threading.Thread(target=team.close, daemon=True)
            closing.start()
            closing.join(CLOSE_S)
        finally:
            # The main thread may be waiting for a rank that is gone. Workers end with this process.
            os._exit(2)

    # Workers inherit this, so the one GPU that they and their libraries see is this rank's.
    os.environ["CUDA_VISIBLE_DEVICES"] = launch.own_gpu(os.environ.get("CUDA_VISIBLE_DEVICES"))
    team = Team(launch, connect(launch, may_host=True))
    with Watchdog(team, end) as watch:
        before, token = signal.signal(signal.SIGTERM, watch.stopped), TEAM.set(team)
        try:
            # The store may end with rank 0's node, and a rank that connects after that would retry for minutes.
            team.gather(None)
            yield team
            team.leave()
        except LayersimError as error:
            watch.fail(team.with_rank(error))
        except Exception:
            watch.fail(team.with_rank(traceback.format_exc()))
        finally:
            signal.signal(signal.SIGTERM, before)
            TEAM.reset(token)
    team.close()
