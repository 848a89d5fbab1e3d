"""`python -m spillway`, for where pip's folder of commands is not on the PATH."""

import sys

from .cli import main

sys.exit(main())
