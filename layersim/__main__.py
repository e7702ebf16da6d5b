"""The `layersim` process. Its imports are late, so that Ctrl-C is quiet from the start."""

import os
import sys

INTERRUPTED = 130


def main() -> None:
    done = False

    def end_early() -> None:
        """Runs after all other exit handlers. Taking torch's modules apart would add a tenth to an estimate's time."""
        if done:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    try:
        import atexit
        import gc
        import signal

        # The modules and the store, which are most of a million objects, live until the process ends.
        gc.set_threshold(2_000_000)
        atexit.register(gc.freeze)
        # Pydantic would search every installed package for its plugins.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
        atexit.register(end_early)
        # Raised inside an import, KeyboardInterrupt can be swallowed or turn into another error.
        if (usual := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
            signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        from layersim import cli
        from layersim.cli.output import guarded_streams

        signal.signal(signal.SIGINT, usual)
        with guarded_streams():
            cli.main()
    except SystemExit as ending:
        done = not ending.code
        raise
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
