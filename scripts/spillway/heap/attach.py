"""The script that the preloaded library runs in a program's interpreter to search for holders.

The library (interpose/process/holder_search.cpp) sets `__file__`. It sets `argument` to JSON text
with the bytes that are live, and with whether it has paused the main thread. It then reads
`answer`, which is JSON text too.
"""

import importlib.util
import json
import os
import sys
import threading
from typing import Any

# The program may have imported another release of Spillway, so this copy gets a name of its own.
NAME = "_spillway_heap"

# The program is paused during the search. So the search gets less time than usual, and skips the
# libraries once it has found this share of the live bytes.
SECONDS = 2
ENOUGH_SHARE = 0.95


def load_this_package() -> Any:
    if NAME not in sys.modules:
        start = os.path.join(os.path.dirname(__file__), "__init__.py")
        spec = importlib.util.spec_from_file_location(NAME, start)
        assert spec and spec.loader
        sys.modules[NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[NAME])
    return sys.modules[NAME]


try:
    bytes_live, is_paused = json.loads(globals()["argument"])
    holders = load_this_package().find_holders(
        SECONDS,
        enough_bytes=ENOUGH_SHARE * bytes_live,
        paused_thread=threading.main_thread().ident if is_paused else None,
    )
    answer = json.dumps(holders)
except Exception as error:
    answer = json.dumps(ascii(error))
