"""How every subcommand reads reports: old ones, awkward ones, hostile ones and broken ones."""

import ctypes
import gzip
import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from harness import BUILD, COMMAND, PROGRAMS, SAMPLES, command_for, exit_report, run, spillway
from schema import faults_in

FIRST, WITH_SITES = SAMPLES / "report-format-1.json", SAMPLES / "report-format-1-sites.json"
READERS = {
    "show": ["show", "{}"],
    "diff": ["diff", FIRST, "{}"],
    "html": ["html", "{}", "-o", "-"],
    "folded": ["export", "{}", "--format", "folded"],
    "perfetto": ["export", "{}", "--format", "perfetto"],
}
HOSTILE = '</script><img src=x onerror="document.title=1"> [bold red]\'; %{x} @DATA@\x1b[2J\x9b\n'


def read_with(reader, folder, file, **options):
    return spillway(
        folder, *(file if word == "{}" else word for word in READERS[reader]), **options
    )


@pytest.mark.parametrize(
    "sample",
    sorted(SAMPLES.glob("report-*.json")),
    ids=lambda path: path.stem,
)
def test_each_sample_keeps_to_the_schema_and_reads_as_it_did(sample, tmp_path):
    assert faults_in(json.loads(sample.read_text())) == []
    assert spillway(tmp_path, "show", sample).stdout == sample.with_suffix(".txt").read_text()
    for reader in "diff", "html", "perfetto":
        assert read_with(reader, tmp_path, sample).stdout


def test_a_missing_package_is_named_and_only_where_it_is_needed(tmp_path):
    left_out = shutil.ignore_patterns("rich*", "plotly*")
    for part in "bin", "lib":
        shutil.copytree(BUILD / part, tmp_path / part, ignore=left_out)
    bare = [sys.executable, "-I", "-S", tmp_path / "bin" / "spillway"]
    said = run([*bare, "show", WITH_SITES], tmp_path, status=2).stderr
    assert said == "spillway: this command needs the Python package rich: pip install rich\n"
    assert run([*bare, "export", WITH_SITES, "--format", "folded"], tmp_path).stdout
    assert json.loads(run([*bare, "replay", "--json", SAMPLES / "trace.csv"], tmp_path).stdout)
    assert (
        "pip install plotly"
        in run([*bare, "html", FIRST, "-o", "p.html"], tmp_path, status=2).stderr
    )


def on_a_terminal(*arguments, columns):
    ours, theirs = pty.openpty()
    variables = {
        "TERM": "xterm",
        "COLUMNS": str(columns),
        "PATH": os.environ["PATH"],
        "LANG": "C.UTF-8",
    }
    # With no site packages, so that it is the copy of rich that `make` has put in place.
    with subprocess.Popen(
        [sys.executable, "-S", COMMAND, *arguments], stdout=theirs, env=variables
    ):
        os.close(theirs)
        output = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while True:
                output += terminal.read(4096)
    return output.decode().replace("\r\n", "\n")


def test_a_terminal_gets_styles_and_folded_words_but_whole_figures():
    styled = on_a_terminal("show", WITH_SITES, columns=80)
    text = re.sub(r"\x1b\[[\d;]*m", "", styled)
    assert text != styled and max(map(len, text.splitlines())) <= 80
    figures = re.compile(r"\d+\.\d [KMG]iB")
    expected = figures.findall(WITH_SITES.with_suffix(".txt").read_text())
    narrow = re.sub(r"\x1b\[[\d;]*m", "", on_a_terminal("show", WITH_SITES, columns=30))
    assert all(figures.findall(" ".join(each.split())) == expected for each in (text, narrow))


def with_unknown_fields(value):
    if isinstance(value, list):
        return [with_unknown_fields(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {name: with_unknown_fields(each) for name, each in value.items()} | {"later": [1]}


@pytest.mark.parametrize("reader", READERS)
def test_a_report_saved_on_windows_or_packed_or_with_unknown_fields_reads_the_same(
    reader, tmp_path
):
    text = json.dumps(with_unknown_fields(json.loads(WITH_SITES.read_text())), indent=2)
    expected = read_with(reader, tmp_path, WITH_SITES).stdout
    windows = text.replace("\n", "\r\n")
    for content in (
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        gzip.compress(text.encode()),
    ):
        (tmp_path / "r.json").write_bytes(content)
        assert read_with(reader, tmp_path, "r.json").stdout == expected


def spoilt(old, new):
    assert old in WITH_SITES.read_bytes()
    return WITH_SITES.read_bytes().replace(old, new, 1)


FAULTS = {
    "No such file": None,
    "empty": b"",
    "cut short": WITH_SITES.read_bytes()[:-20],
    "not JSON": b"\xff\x00\xfe",
    "not an object": b"[]",
    "nested": b"[" * 1_000_000,
    "newer": b'{"format": 2}',
    "process is missing": b'{"format": 1}',
    "devices[0].requests is not": spoilt(b'"requests": ', b'"requests": "5", "was": '),
    "out of range": spoilt(b'"requests": ', b'"requests": -'),
    "seconds is out of range": spoilt(b'"seconds": ', b'"seconds": NaN, "was": '),
    "frames[0].offset is not": spoilt(b'"offset": ', b'"offset": [], "was": '),
    "pools.small is not": spoilt(b'"small": ', b'"small": 5, "was": '),
    "list of strings": spoilt(b'"command": [', b'"command": [[],'),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_report_gets_one_line_and_the_others_are_still_shown(fault, tmp_path):
    if FAULTS[fault] is not None:
        (tmp_path / "bad.json").write_bytes(FAULTS[fault])
    done = spillway(tmp_path, "show", "bad.json", FIRST, status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("spillway: ") and "bad.json: " in line and fault in line
    assert done.stdout == FIRST.with_suffix(".txt").read_text()
    for reader in "diff", "html", "perfetto":
        done = read_with(reader, tmp_path, "bad.json", status=2)
        assert (done.stdout, done.stderr) == ("", line + "\n")


def test_a_file_without_end_gets_one_line(tmp_path):
    (line,) = spillway(tmp_path, "show", "/dev/zero", status=2).stderr.splitlines()
    assert "256 MiB" in line


def test_no_output_replaces_its_own_report_and_a_failed_write_gets_one_line(tmp_path):
    shutil.copy(WITH_SITES, tmp_path / "r.json")
    for words in ["html"], ["export", "--format=perfetto"]:
        for target, fault in ("./r.json", "input reports"), ("/dev/full", "No space"):
            (line,) = spillway(
                tmp_path, *words, "r.json", "-o", target, status=2
            ).stderr.splitlines()
            assert fault in line
    assert (tmp_path / "r.json").read_bytes() == WITH_SITES.read_bytes()


def allocate_under_hostile_names(cuda):
    def work():
        ctypes.CDLL(None).prctl(15, b"</script>\x1b[2J\xff")  # PR_SET_NAME
        (name,) = (each for each in os.listdir(b".") if each.endswith(b".so"))
        library, answer = ctypes.CDLL(os.fsdecode(b"./" + name)), ctypes.c_uint64()
        for size in 1000, 2**31:
            library.call_from_here(
                cuda.library.cuMemAlloc_v2, ctypes.byref(answer), ctypes.c_size_t(size), None
            )

    cuda.free(cuda.allocate(1))  # The page draws streams only if there are two.
    cuda.in_thread(work)


def hostile_report(folder):
    """The thread, the command line and a library have such names, and then so does all else."""
    shutil.copy(PROGRAMS / "libcaller.so", folder / os.fsdecode(b"<b>\x1b[2J;\xff.so"))
    command = [*command_for(allocate_under_hostile_names), HOSTILE.encode() + b"\xff"]
    done = run(
        command, folder, stacks=2, report=f"{HOSTILE.replace('%', '%%').replace('/', '')}.json"
    )
    assert not re.search("[\x1b\x9b]", done.stderr) and "spills to" in done.stderr
    assert all(path.read_bytes().isascii() for path in folder.glob("*.json"))

    report = exit_report(folder)
    assert report["streams"][-1]["name"] == "</script>\x1b[2J\ufffd"
    report["process"]["host"] = report["devices"][0]["name"] = HOSTILE + "\ud800"
    report["events"][0]["message"] = report["events"][0]["explanation"][0] = HOSTILE
    report["notes"] = [HOSTILE]
    for frame in report["frame_table"]:
        frame["function" if "kind" in frame else "symbol"] = HOSTILE
    report["frame_table"].append({"kind": "range", "name": HOSTILE})
    for site in report["sites"]:
        site["stack"].append(len(report["frame_table"]) - 1)
    (folder / "r.json").write_bytes(json.dumps(report).encode().replace(b"\\ufffd", b"\xff"))
    return folder / "r.json"


def strings_in(value):
    if isinstance(value, (dict, list)):
        parts = value.values() if isinstance(value, dict) else value
        return [text for part in parts for text in strings_in(part)]
    return [value] if isinstance(value, str) else []


def test_hostile_names_stay_text_in_every_output(tmp_path):
    report = hostile_report(tmp_path)
    spelt = ascii(HOSTILE)[1:-1].replace("\\'", "'")
    outputs = {
        reader: read_with(reader, tmp_path, report) for reader in READERS if reader != "html"
    }
    outputs["diff"] = spillway(tmp_path, "diff", WITH_SITES, report)
    outputs["ranges"] = spillway(tmp_path, "show", "--by=range", report)
    outputs["check"] = spillway(tmp_path, "check", report, status=1)
    outputs["merged"] = spillway(tmp_path, "show", "--merge", WITH_SITES, report)
    for name, done in outputs.items():
        text = "\n".join(strings_in(json.loads(done.stdout))) if name == "perfetto" else done.stdout
        assert (text + done.stderr).replace("\n", "").isprintable()
        assert spelt in text.replace(r"\x3b", ";"), name
    (line,) = outputs["folded"].stdout.splitlines()
    assert line.count(";") == 3  # between a range, two Python frames and the library's
    assert r"(</script>\x1b[2J" + "\ufffd)" in outputs["show"].stdout

    styled = on_a_terminal("show", report, columns=400)
    assert spelt in styled and re.sub(r"\x1b\[[\d;]*m|\n", "", styled).isprintable()
