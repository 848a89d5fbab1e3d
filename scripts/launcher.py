"""Part of PREFIX/bin/spillway (see launcher.c). It finds the package from there."""

import sys
from pathlib import Path

OLDEST_PYTHON = (3, 9)

if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"spillway: this needs Python 3.9 or later, and {sys.executable} is older")
    lib = Path(sys.argv[0]).resolve().parent.parent / "lib"
    # lib/python may go on a program's PYTHONPATH, so the command's packages lie apart.
    sys.path[:0] = [str(lib / "python"), str(lib / "spillway")]
    from spillway.cli import main

    sys.exit(main())
