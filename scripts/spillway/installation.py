"""Where this copy of Spillway lies, and which release it is."""

from pathlib import Path

VERSION = "0.1.0"
PACKAGE = Path(__file__).resolve().parent

# It holds lib, include and share. pip puts those inside this package, and make puts this package
# inside them, as PREFIX/lib/python/spillway.
PREFIX = PACKAGE if (PACKAGE / "include").is_dir() else PACKAGE.parent.parent.parent
LIBRARY = PREFIX / "lib" / "libspillway.so"
