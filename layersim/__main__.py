"""The `layersim` process. Its imports are late, so that Ctrl-C is quiet from the start."""

import os
import sys

INTERRUPTED = 130


def main() -> None:
    try:
        import signal

        # Raised inside an import, KeyboardInterrupt can be swallowed or turn into another error.
        if (usual := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
            signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        from layersim import cli
        from layersim.cli.output import guarded_streams

        signal.signal(signal.SIGINT, usual)
        with guarded_streams():
            cli.main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
