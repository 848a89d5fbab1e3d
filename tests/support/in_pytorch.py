"""Runs the Python that has PyTorch, on the stand-ins, where Spillway can be imported."""

import json

from harness import BUILD, DEPS, PROGRAMS, ROOT, lacking, run

PYTHON = DEPS / "pytorch/bin/python"
IN_PYTHON = ROOT / "tests/in_python/programs"


def stand_ins_for(folder):
    """The variables that every PyTorch job needs."""
    if not PYTHON.exists():
        lacking("PyTorch could not be installed")
    return {
        "LD_LIBRARY_PATH": f"{PROGRAMS}/pytorch:{PROGRAMS}/sim",
        "PYTHONPATH": BUILD / "lib/python",
        "HOME": folder,
    }


def variables_for(folder):
    """The same for a small device, with nothing preloaded."""
    return stand_ins_for(folder) | {"preload": False, "mib": 256}


def python(folder, *arguments, **options):
    return run([PYTHON, *arguments], folder, timeout=300, **variables_for(folder) | options)


def notebook(folder, cells, **options):
    """Returns each cell's output, as a dictionary with its `text` and its `html`."""
    done = python(folder, IN_PYTHON / "run_cells.py", stdin=json.dumps(cells).encode(), **options)
    return json.loads(done.stdout)
