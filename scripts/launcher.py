#!/usr/bin/env python3
"""Installed as PREFIX/bin/spillway. It finds the package from there, so the prefix can move."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "lib" / "python"))
    from spillway.cli import main

    sys.exit(main())
