"""`spillway replay` reads traces in every usual form, and agrees with the preloaded library."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from array import array

import pytest

from harness import BUILD, PROGRAMS, ROOT, GiB, MiB, exit_report, run, spillway

SAMPLE = (ROOT / "tests/samples/trace.csv").read_text()
LINES = SAMPLE.splitlines()


def replay(folder, content, *options, status=0):
    (folder / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
    return spillway(folder, "replay", *options, "t", status=status)


def answers(folder, content, *options):
    return json.loads(replay(folder, content, "--json", *options).stdout)


def test_the_sample_reads_as_it_always_has(tmp_path):
    done = replay(tmp_path, SAMPLE)
    assert done.stdout.startswith("6 requests, with 1.3 GiB live at the peak, on a device of 80.0")
    assert " ".join(done.stdout.split()).endswith(
        "off 1.3 GiB 1.00 6 100.00% 1.3 GiB 1.00 mapped 1.3 GiB 1.01 52 866.67% 1.3 GiB 1.00"
    )
    assert done.stderr == "spillway: t: line 9: a request that failed is left out\n"


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def with_cells(change, delimiter=","):
    header, *rows = (line.split(",") for line in LINES)
    rows = [[*row[:4], change(int(row[4])), row[5]] for row in rows]
    return "\n".join(delimiter.join(row) for row in (header, *rows))


FORMS = {
    "gzip": gzip.compress(SAMPLE.encode()),
    "xz": lzma.compress(SAMPLE.encode()),
    "bzip2": bz2.compress(SAMPLE.encode()),
    "zip": zipped(trace=SAMPLE),
    "windows": "\ufeff" + SAMPLE.replace("\n", "\r\n"),
    "old mac": SAMPLE.replace("\n", "\r"),
    "unicode text": SAMPLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "compressed unicode": gzip.compress(SAMPLE.encode("utf-16")),
    "semicolons": "sep=;\n" + SAMPLE.replace(",", ";"),
    "title and padding": "Läufe,,\n,,\n".encode("cp1252")
    + SAMPLE.replace("\n", ",,\n,,\n").encode(),
    "quoted": "\n".join('"' + line.replace(",", '", "') + '"' for line in LINES),
    "columns reversed": "\n".join(",".join(reversed(line.split(","))) for line in LINES),
    "no header": "\n".join(LINES[1:]),
    "capitals": SAMPLE.upper(),
    "repeated header": "\n".join([*LINES[:3], LINES[0], *LINES[3:]]),
    "thousands": with_cells(lambda size: f'"{size:,}"'),
    "german numbers": with_cells(lambda size: f"{size:,}".replace(",", ".") + ",00", ";"),
    "floats": with_cells(lambda size: f"{size}.0"),
    "scientific": with_cells(lambda size: f"{size:.12E}"),
    "requests for nothing": SAMPLE + "1,t,allocate,(nil),0,0\n" * 2 + "1,t,free,(nil),0,0\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form, tmp_path):
    seen = answers(tmp_path, FORMS[form])
    assert (seen["requests"], seen["bytes_in_use_peak"]) == (6, 1300 * MiB + 3 * MiB + 1000 + 77)
    assert seen["policies"]["off"]["bytes_reserved_peak"] == 1306 * MiB


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("1,t,allocate,0x99,many,0", "the size 'many'"),
        ("1,t,allocate,0x99,-5,0", "the size '-5'"),
        ("1,t,allocate,0x99,1.5,0", "whole number"),
        ("1,t,allocate,0x99,1.000,0", "two ways"),
        ("1,t,allocate,0x99,99999999999999999999,0", "more than any device"),
        ("1,t,allocate,here,5,0", "the pointer 'here'"),
        ("1,t,\x1b[2Jmove,0x99,5,0", "the action '\\x1b[2jmove'"),
        ("1,t,allocate,0x99,51", "5 columns"),
        ("1,t,allocate,0x99,1,024,0", "7 columns"),
        (LINES[1], "still live from line 2"),
        ("x" * 100_000, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_line_is_named_by_its_number(line, complaint, tmp_path):
    done = replay(tmp_path, "\n".join([*LINES[:2], "", line, *LINES[2:]]), status=2)
    (said,) = done.stderr.splitlines()
    assert said.startswith("spillway: t: line 4: ") and complaint in said and done.stdout == ""


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "starts with Thread,Time"),
        (bytes(range(256)) * 4, "starts with Thread,Time"),
        ("0x1,allocate,5,0", "line 1: no header"),
        (FORMS["xz"][:-20], "cut short"),
        (FORMS["gzip"][:30] + b"\xff" * 99, "can't read t"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (zipped(one=SAMPLE, two=SAMPLE), "2 files"),
        (zipped(mimetype="", content=""), "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_is_no_trace_gets_one_line(content, complaint, tmp_path):
    (said,) = replay(tmp_path, content, status=2).stderr.splitlines()
    assert complaint in said


def test_the_end_of_a_log_is_replayed_with_a_note(tmp_path):
    done = spillway(tmp_path, "replay", "-", stdin="\n".join([LINES[0], *LINES[-2:]]).encode())
    assert "line 2 and 1 more: a free of something" in done.stderr
    assert done.stdout == "The trace has no requests.\n"


EARLY_LOG = """\
Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,Current Allocs,Location
Alloc,0,0x7f0000000000,0,7000,0,0,1,a.cu:1
Alloc,1,0x7e0000000000,0,99999,0,0,2,a.cu:2
Free,0,0x7f0000000000,0,0,0,0,1,a.cu:3
Alloc,0,0x7f0000000000,0,5000,0,0,2,a.cu:4
Alloc,0,0x7f0000200000,0,3000,0,0,3,a.cu:5
"""


def test_an_early_log_of_rmms_is_replayed_for_one_device(tmp_path):
    done = replay(tmp_path, EARLY_LOG, "--json")
    assert json.loads(done.stdout)["bytes_in_use_peak"] == 8000
    assert "line 3: a row is left out, because only the first device" in done.stderr


def test_options_are_checked_and_applied(tmp_path):
    for option in "--device-size=50%", "--device-size=0", "--headroom=lots":
        assert option.split("=")[1] in replay(tmp_path, SAMPLE, option, status=2).stderr
    assert "No such file" in spillway(tmp_path, "replay", "missing", status=2).stderr
    assert answers(tmp_path, SAMPLE, "--device-size=1g")["policies"]["adaptive"]["spills"]
    primed = answers(tmp_path, SAMPLE, "--initial-pool-size=2G")["policies"]["adaptive"]
    assert (primed["driver_allocs"], primed["bytes_reserved_peak"]) == (1, 2 * GiB)


@pytest.mark.parametrize("pool", ["adaptive", "exclusive"])
def test_it_says_what_the_library_does_with_a_log_that_rmm_wrote(pool, tmp_path):
    steps = array("Q")
    for request in range(600):
        steps.extend(
            [request % 40, 0] * (request >= 40) + [request % 40, 7**request % (60 * MiB) + MiB]
        )
    contest = [BUILD / "gpu/contest", "rmm-log", "once"]
    instant = {"LD_LIBRARY_PATH": PROGRAMS / "sim-instant", "mib": 8192, "preload": False}
    log = run(contest, tmp_path, stdin=steps.tobytes(), **instant).stdout
    said = answers(tmp_path, log, "--device-size=8G")["policies"][pool]

    def device_after_running(size):
        options = {"mib": size // MiB, "pool": pool, "report": "r.json"}
        run([PROGRAMS / "replay"], tmp_path, stdin=log.encode(), **options)
        return exit_report(tmp_path)["devices"][0]

    device = device_after_running(8 * GiB)
    assert device["requests"] == 600
    assert all(said[name] == device[name] for name in ("bytes_reserved_peak", "driver_allocs"))
    assert device_after_running(said["smallest_device"])["pools"]["spill"]["pages_peak"] == 0
    assert device_after_running(said["smallest_device"] - 16 * MiB)["pools"]["spill"]["pages_peak"]

    small = said["smallest_device"] * 3 // 4 // (2 * MiB) * 2 * MiB
    short = answers(tmp_path, log, f"--device-size={small}")["policies"][pool]
    assert short["spills"] and short["bytes_spilled_peak"] == pytest.approx(
        device_after_running(small)["bytes_spilled_peak"], rel=0.1
    )


def test_usual_and_unusual_rows_keep_their_order_and_numbers_across_megabytes(tmp_path):
    """The library reads the first kind, in pieces, and Python the second."""
    rows = ["Thread,Time,Action,Pointer,Size,Stream"]
    for block in range(1, 40_000):
        quote = '"' * (block % 7 == 0)
        rows += [
            f"1,0:00,allocate,{block:#x},{block},0x0",
            f"1,0:00,{quote}free{quote},{block:#x},1,0",
        ]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    answers = json.loads(spillway(tmp_path, "replay", "--json", "t.csv").stdout)
    assert answers["requests"] == answers["bytes_in_use_peak"] == 39_999

    (tmp_path / "t.csv").write_text("\n".join([*rows, rows[1], rows[1], ""]))
    complaint = spillway(tmp_path, "replay", "t.csv", status=2).stderr
    assert "line 80001: 0x1 is allocated again, but is still live from line 80000" in complaint
