"""Runs the Python that has PyTorch, on the stand-ins, where Spillway can be imported."""

import json

from harness import BUILD, DEPS, PROGRAMS, ROOT, lacking, run

PYTHON = DEPS / "pytorch/bin/python"
IN_PYTHON = ROOT / "tests/in_python/programs"


def variables_for(folder):
    if not PYTHON.exists():
        lacking("PyTorch could not be installed")
    return {
        "preload": False,
        "mib": 256,
        "LD_LIBRARY_PATH": f"{PROGRAMS}/pytorch:{PROGRAMS}/sim",
        "PYTHONPATH": BUILD / "lib/python",
        "HOME": folder,
    }


def python(folder, *arguments, **options):
    return run([PYTHON, *arguments], folder, timeout=300, **variables_for(folder) | options)


def notebook(folder, cells, **options):
    """Returns each cell's output, as a dictionary with its `text` and its `html`."""
    done = python(folder, IN_PYTHON / "run_cells.py", stdin=json.dumps(cells).encode(), **options)
    return json.loads(done.stdout)
