"""tests/clients/server.cpp, which runs until it is ended."""

import contextlib

from harness import PROGRAMS, started


@contextlib.contextmanager
def serving(folder, kind, mebibytes, *more, **options):
    """SIGTERM ends it with the `with` statement."""
    with started([PROGRAMS / "server", kind, str(mebibytes), *more], folder, **options) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.terminate()
