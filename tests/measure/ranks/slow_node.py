"""A job whose rank 0, the store's host, fails at once, and whose rank 1 is slow to start and to notice."""

import os
import sys
import time
from pathlib import Path

from layersim.measure.ranks import watch
from layersim.spec.errors import LayersimError
from layersim.spec.request.torchrun import launch_of
from layersim.step.ranks.joining import joined


def main(started):
    launch = launch_of(os.environ)
    if launch.rank == 1:
        time.sleep(2)
        started.touch()
        watch.BEAT_S = 2
    with joined(launch, lambda reason: print(reason, file=sys.stderr)):
        if launch.rank == 0:
            raise LayersimError(f"failed {'after' if started.exists() else 'before'} rank 1 started")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
