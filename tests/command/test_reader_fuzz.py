"""A seeded fuzz of the readers of snapshots, reports and traces, through the commands.

Whatever the input, a command must give a result or a refusal of one line, within caps on memory and
CPU time. READER_FUZZ_CASES sets the number of inputs of each kind, and READER_FUZZ_SEED picks other
inputs. An input that fails is kept in the test's folder.
"""

import bz2
import contextlib
import copy
import gzip
import importlib
import io
import json
import lzma
import os
import pickle
import pickletools
import random
import resource
import signal
import sys
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import snapshots
from harness import BUILD, SAMPLES, GiB, command_without_cuda, run

CASES = int(os.environ.get("READER_FUZZ_CASES", 60))
SEED = os.environ.get("READER_FUZZ_SEED", "1")

# For all the commands that read one input. The readers reserve address space that they never touch.
MOST_ADDRESS_SPACE = 2 * GiB
MOST_CPU_SECONDS = 5

INPUT = "bad.json"
REPORTS = sorted(SAMPLES.glob("report-*.json"))
OF_REPORTS = [
    ["show", INPUT],
    ["show", INPUT, "--json", "--all-frames"],
    ["show", INPUT, "--by", "range"],
    ["show", INPUT, "{sample}"],
    ["show", INPUT, "{sample}", "--merge"],
    ["html", INPUT, "-o", "-"],
    ["check", INPUT],
    ["check", INPUT, "--max-peak", "1", "--json"],
    ["check", "{sample}", "--baseline", INPUT, "--max-leaked", "0"],
    ["diff", "{sample}", INPUT],
    ["diff", INPUT, "{sample}", "--json"],
    ["export", INPUT, "--format", "folded"],
    ["export", INPUT, "--format", "perfetto"],
]
OF_TRACES = [["replay", INPUT], ["replay", INPUT, "--json", "--device-size", "1G"]]

NUMBERS = [0, 1, 2, 255, 1 << 20, 1 << 31, 1 << 40, 1 << 48, (1 << 62) - 1, (1 << 64) - 1]
TEXTS = ["", "\0", "a\nb", "\ud800", "\x1b[2J", "é" * 5000, "<" * 300 + ">" * 300, "/", "x.py"]
TEXTS += ["exit", "term", "snapshot", "leak", "python", "range", "oom", "spill", "refusal"]
TEXTS += ["alloc", "free", "free_completed", "segment_free", "segment_map", "active_allocated"]
ODD_VALUES = [None, True, -1, 1 << 64, 10**400, 0.5, 1e308, float("nan"), "7", [], {}, [[]], [0]]
CELLS = ["", "0", "-1", "(nil)", "0x0", "0x" + "f" * 16, "f" * 17, "1e99", "1e14", "1.000", "1,024"]
CELLS += [str(1 << 48), "9" * 5000, "٣", "²", '"', '"a\rb"', "\0", "allocate", "free", "Size"]
CELLS += ["Device ID", '"' + "x" * 60_000, "x" * 70_000]


def with_spoilt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Headers decide the most, so they get more than their share.
        at = rng.randrange(min(len(content), rng.choice([64, 1 << 30, 1 << 30])) + 1)
        other, length = rng.randrange(len(content) + 1), rng.choice([1, 2, 4, 8, 200])
        start, end, new = rng.choice(
            [
                (at, at + 1, rng.randbytes(1)),
                (at, at + 1, bytes(each ^ 1 << rng.randrange(8) for each in content[at : at + 1])),
                (at, at + length, b"\xff" * length),
                (at, at + length, b""),
                (at, at, content[other : other + length] * rng.choice([1, 1, 2000])),
                (at, len(content), b""),
            ]
        )
        content[start:end] = new
    return bytes(content)


def places_in(value):
    """Each list or dictionary in it, with each of its indices or keys."""
    places, seen, left = [], set(), [value]
    while left:
        if isinstance(owner := left.pop(), (list, dict)) and id(owner) not in seen:
            seen.add(id(owner))
            keys = list(owner) if isinstance(owner, dict) else range(len(owner))
            places += [(owner, key) for key in keys]
            left += [owner[key] for key in keys]
    return places


def with_spoilt_fields(document, rng):
    """Most changes keep a field's type, so that the file gets past the checks and is used."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Each name is as likely as any other, though a few names make up most of a file.
        by_name = {}
        for owner, key in places_in(document):
            by_name.setdefault(key if isinstance(key, str) else "", []).append((owner, key))
        if not by_name:
            break
        namesakes = rng.choice(list(by_name.values()))
        owner, key = rng.choice(namesakes)
        old, how = owner[key], rng.random()
        if how < 0.1:
            del owner[key]
        elif how < 0.25:
            owner[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        elif isinstance(old, list):
            longer = old * (200 // (len(places_in(old)) // 20 + len(old) + 1) + 2)
            owner[key] = rng.choice([[], old[:1], old[::-1], longer])
        elif isinstance(old, dict):
            owner[key] = dict(rng.sample(list(old.items()), len(old) // 2))
        else:
            new = rng.choice(TEXTS if isinstance(old, str) else NUMBERS)
            for each, name in namesakes if how < 0.6 else [(owner, key)]:
                each[name] = new
    return document


def with_spoilt_opcodes(content, rng):
    starts = [at for _, _, at in pickletools.genops(content)]
    steps = [content[start:end] for start, end in zip(starts, [*starts[1:], None])]
    opcodes = [each.code.encode("latin-1") for each in pickletools.opcodes]
    # Dictionaries whose key is a tuple of great depth, or one with each level shared.
    nests = [b"})" + levels + b"Ns" for levels in (b"\x85" * 300_000, b"2\x86" * 60)]
    for _ in range(rng.choice([1, 2, 4])):
        at = rng.randrange(1, len(steps))
        new = rng.choice([b"", *(rng.choice(each) for each in (steps, opcodes, nests))])
        steps[at : at + rng.randrange(2)] = [new]
    return b"".join(steps)


def spoilt_snapshot(rng):
    snapshot, protocol = snapshots.training(), rng.randrange(2, 6)
    if (how := rng.random()) < 0.03:
        return json.dumps(with_spoilt_fields(snapshot, rng)).encode()
    if how < 0.7:
        snapshot = snapshot["segments"] if how < 0.1 else snapshot
        return pickle.dumps(with_spoilt_fields(snapshot, rng), protocol)
    spoil = with_spoilt_opcodes if how < 0.85 else with_spoilt_bytes
    return spoil(pickle.dumps(snapshot, protocol), rng)


def spoilt_report(sample, rng):
    if rng.random() < 0.2:
        return with_spoilt_bytes(sample.read_bytes(), rng)
    # With an indent of 1, as the library writes it, the reader takes a quicker path.
    report = with_spoilt_fields(json.loads(sample.read_bytes()), rng)
    return json.dumps(report, indent=rng.choice([1, None])).encode()


def spoilt_trace(rng):
    content = (SAMPLES / "trace.csv").read_bytes()
    if rng.random() < 0.3:
        return with_spoilt_bytes(content, rng)
    rows = [line.split(",") for line in content.decode().splitlines()]
    for _ in range(rng.choice([1, 1, 2, 4])):
        row, how = rng.choice([rows[0], *rows]), rng.random()
        if how < 0.4:
            row[rng.randrange(len(row))] = rng.choice(CELLS)
        elif how < 0.7:
            row[-2:-1] = [str(rng.randrange(1 << rng.randrange(50)))]
        elif how < 0.8:
            row.insert(rng.randrange(len(row)), rng.choice(CELLS))
        elif how < 0.9:
            rows.remove(row)
        else:
            rows.insert(rng.randrange(len(rows)), list(row))
    text = rng.choice(["\n", "\r\n", "\r"]).join(map(rng.choice(",,,;\t").join, rows))
    return text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def zipped(content, method):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("é"), content, method)
    return packed.getvalue()


def packed_and_spoilt(content, rng):
    methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    packed = rng.choice(
        [
            lambda: gzip.compress(content, mtime=0),
            lambda: bz2.compress(content, 1),
            lambda: lzma.compress(content, preset=0),
            *[lambda: zipped(content, rng.choice(methods))] * 3,
        ]
    )()
    # A zip file has its directory at the end.
    step = rng.choice([1, -1])
    return with_spoilt_bytes(packed[::step], rng)[::step] if rng.random() < 0.8 else packed


def case_of(kind, rng):
    """An input, and the commands that are to read it."""
    sample = rng.choice(REPORTS)
    commands = [[word.format(sample=sample) for word in each] for each in rng.sample(OF_REPORTS, 3)]
    if kind == "report":
        content = spoilt_report(sample, rng)
    elif kind == "snapshot":
        content, commands = spoilt_snapshot(rng), [*commands, rng.choice(OF_TRACES)]
    else:
        content, commands = spoilt_trace(rng), [rng.choice(OF_TRACES)]
    return packed_and_spoilt(content, rng) if rng.random() < 0.15 else content, commands


def outcome_of(command):
    """Runs the command in this process. Anything but "result" or "refusal" describes a fault."""
    from spillway import cli

    sys.argv = ["spillway", *command]
    output, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            status = cli.main()
    except BaseException:
        return traceback.format_exc(-4)
    lines = errors.getvalue().splitlines()
    are_ours = all(line.startswith("spillway: ") and line.isprintable() for line in lines)
    # No input here is large, so a refusal for its size means that a reader has hit a cap.
    # The exception is a zip file, whose LZMA header may ask for 4 GiB and has no checksum.
    is_zip = Path(INPUT).is_file() and Path(INPUT).read_bytes().startswith(b"PK")
    at_a_cap = ["larger than a", "far longer", *([] if is_zip else ["too little memory"])]
    is_at_a_cap = any(words in errors.getvalue() for words in at_a_cap)
    if (status == 0 and are_ours) or (status == 1 and command[0] == "check" and not lines):
        return "result"
    if status == 2 and are_ours and len(lines) == 1 and not is_at_a_cap:
        return "refusal"
    return f"status {status} with {lines}"


def outcomes_under_caps(commands, cpu_seconds=MOST_CPU_SECONDS):
    """They run in a fork, so that a crash ends nothing else and no cache outlives its input."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_AS, (MOST_ADDRESS_SPACE,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
            with open(writing, "w") as pipe:
                for command in commands:
                    print(json.dumps(outcome_of(command)), file=pipe, flush=True)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        outcomes = [json.loads(line) for line in pipe]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if len(outcomes) < len(commands):
        outcomes.append(f"ended by {signal.Signals(-status).name if status < 0 else 'an exit'}")
    return outcomes


def load_the_commands():
    """Once, and not in each fork. Plotly's 5 MB would take most of the time that `html` takes."""
    sys.path.insert(0, str(BUILD / "lib/spillway"))
    for name in "show", "html", "check", "diff", "export", "replay":
        importlib.import_module(f"spillway.commands.{name}")
    importlib.import_module("spillway.cli")
    importlib.import_module("rich.table")
    importlib.import_module("rich.console")
    sys.modules["spillway.commands.html"].find_plotly = lambda: Path(os.devnull)


def fuzz(kind, seed, cases):
    load_the_commands()
    counts, faults = Counter(), []
    for number in range(cases):
        content, commands = case_of(kind, random.Random(f"{kind} {seed} {number}"))
        Path(INPUT).write_bytes(content)
        for command, outcome in zip(commands, outcomes_under_caps(commands)):
            if outcome in ("result", "refusal"):
                counts[outcome] += 1
            else:
                Path(kept := f"{kind}-{number}.input").write_bytes(content)
                faults.append(f"spillway {' '.join(command).replace(INPUT, kept)}: {outcome}")
    print(json.dumps({"counts": counts, "faults": faults}))


@pytest.mark.parametrize("kind", ["snapshot", "report", "trace"])
def test_a_spoilt_file_gives_a_result_or_a_refusal_of_one_line(kind, tmp_path):
    command = command_without_cuda(fuzz, kind, SEED, CASES)
    done = run(command, tmp_path, preload=False, timeout=120 + CASES)
    found = json.loads(done.stdout)
    assert not found["faults"], "\n".join([f"In {tmp_path}:", *found["faults"]])
    assert done.stderr == ""
    # A fuzz whose inputs were all refused, or all harmless, would show little.
    assert min(found["counts"].get(each, 0) for each in ("result", "refusal")) >= CASES // 10


def read_with_a_faulty_reader():
    load_the_commands()
    from spillway import errors
    from spillway.commands import export

    def refuse_in_two_lines():
        raise errors.CommandError("one", "two")

    for fault in (
        lambda: 1 // 0,
        lambda: os.kill(os.getpid(), signal.SIGSEGV),
        lambda: bytes(MOST_ADDRESS_SPACE),
        lambda: sum(range(1 << 60)),
        refuse_in_two_lines,
    ):
        export.read_report = lambda *_, fault=fault, **__: fault()
        (outcome,) = outcomes_under_caps([["export", INPUT, "--format", "folded"]], cpu_seconds=1)
        print(outcome.splitlines()[-1].partition(": ")[0])


def test_the_fuzz_notices_a_traceback_a_crash_each_cap_and_a_second_line(tmp_path):
    done = run(command_without_cuda(read_with_a_faulty_reader), tmp_path, preload=False)
    assert done.stdout.splitlines() == [
        "ZeroDivisionError",
        "ended by SIGSEGV",
        "MemoryError",
        "ended by SIGXCPU",
        "status 2 with ['spillway",
    ]
