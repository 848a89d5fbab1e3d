"""Four ranks under a real `mpirun`, on the simulator."""

import re
import shutil
import sys

import pytest

from harness import COMMAND, PROGRAMS, MiB, lacking, reports, run, spillway
from launchers import ANY_MACHINE

pytestmark = pytest.mark.clients

RANKS = 4

RUN = [sys.executable, COMMAND, "run"]


def mpirun(ranks):
    launcher = shutil.which("mpirun") or lacking("mpirun is not installed")
    variables = [f"{name}={value}" for name, value in ANY_MACHINE.items()]
    return ["env", *variables, launcher, "-n", str(ranks)]


def launch(command, folder, **options):
    """Each rank's program needs 200 MiB, on a device of 64."""
    done = run(command, folder, preload=False, mib=64, HOME=folder, **options)
    at_exit = [report for report in reports(folder).values() if report["reason"] == "exit"]
    return done, sorted(at_exit, key=lambda report: report["process"]["rank"])


@pytest.mark.parametrize("order", ["after the launcher", "before it"])
def test_each_rank_leaves_its_own_report_and_show_merges_them(order, tmp_path):
    first, second = [mpirun(RANKS), [*RUN, "--"]][:: 1 if order.startswith("after") else -1]
    done, ranks = launch([*first, *second, PROGRAMS / "outgrow"], tmp_path)
    assert done.stdout.count("every byte read back") == RANKS
    assert [report["process"]["rank"] for report in ranks] == list(range(RANKS))

    shown = spillway(tmp_path, "show", *tmp_path.glob("spillway-*.json")).stdout
    assert "4 ranks on 1 host" in shown and "4 ranks spilled" in shown
    assert re.search(r"in use, peak( +200\.0 MiB){3} +800\.0 MiB", shown)


def host_bytes(folder):
    """To within 0.05 GiB, as the library counts it."""
    count, unit = re.search(r"Host +([\d.]+) (.)iB", spillway(folder, "doctor").stdout).groups()
    return float(count) * 1024 ** " KMGT".index(unit)


def test_the_ranks_share_the_hosts_spill_limit(tmp_path):
    limit = 400 * MiB
    options = ["--spill-limit", f"{100 * limit / host_bytes(tmp_path):.6f}%", "--report=%r.json"]
    # A rank that fails would have the launcher end the others.
    program = ["sh", "-c", '"$0" || true', PROGRAMS / "outgrow"]

    done, _ = launch([*mpirun(1), *RUN, *options, "--", *program], tmp_path)
    assert "every byte read back" in done.stdout

    done, ranks = launch([*mpirun(RANKS), *RUN, *options, "--", *program], tmp_path)
    assert (
        done.stderr.count("exceed SPILLWAY_SPILL_LIMIT") == RANKS and "Finished" not in done.stdout
    )
    spilled = [report["devices"][0]["bytes_spilled_peak"] for report in ranks]
    assert spilled == [pytest.approx(limit / RANKS, abs=10 * MiB)] * RANKS
    assert {f"{rank}.json" for rank in range(RANKS)} <= set(reports(tmp_path))
