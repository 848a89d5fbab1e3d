"""tests/clients/solver.cpp, whose call sites the tests know by name and by line."""

import re

from harness import PROGRAMS, ROOT, run

SOLVER = PROGRAMS / "solver"


def place(function, program="solver"):
    """A pattern for that function at its marked line."""
    source = ROOT / "tests" / "clients" / f"{program}.cpp"
    lines = source.read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"// site: {function}"))
    return rf"{function}(\(.*\))? at {re.escape(str(source))}:{number}\b"


def run_ranks(folder, steps_of_each, **options):
    for rank, steps in enumerate(steps_of_each):
        command = [SOLVER, "leak", str(steps)]
        run(command, folder, stacks=16, report="r%r.json", RANK=rank, **options)
    return sorted(path.name for path in folder.glob("r*.json"))
