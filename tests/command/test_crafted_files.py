"""Files that are made to crash a reader or to keep it busy, and sound ones that resemble them."""

import bz2
import gzip
import io
import json
import pickle
import pickletools
import struct
import sys
import zipfile

import pytest

from harness import COMMAND, SAMPLES, MiB, run
from snapshots import BASE, entry, frame, of_history, training
from spillway.readers import data_pickle

HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
ONE_HASH = (1 << 61) - 1  # Python hashes a whole number to its remainder by this.


def capped(folder, content, command, *options, status=2, cpu_seconds=3):
    """The caps turn a hang or a flood of memory into a failure, however busy the machine is."""
    (folder / "bad.json").write_bytes(content)
    limits = f'ulimit -c 0; ulimit -t {cpu_seconds}; ulimit -v {2 << 20}; exec "$@"'
    words = ["sh", "-c", limits, "sh", sys.executable, COMMAND, command, "bad.json", *options]
    return run(words, folder, status, preload=False)


def refusal_of(folder, content, *command, **options):
    done = capped(folder, content, *command, **options)
    (line,) = done.stderr.splitlines()
    assert line.startswith("spillway: ") and "bad.json: " in line and done.stdout == ""
    return line


def opcodes_of(value):
    """Those that make the value, without the pickle's start and end."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def dictionary_with(keys):
    return b"\x80\x04}(" + b"".join(key + b"N" for key in keys) + b"u."


def shared_tuple():
    """Each of its 60 levels holds the one below twice."""
    return b")" + b"".join(b"\x94h%c\x86" % level for level in range(60))


def deep_tuple():
    return b")" + b"\x85" * 300_000


def colliding_numbers():
    return [b"\x8a\x0a" + (at * ONE_HASH).to_bytes(10, "little") for at in range(60_000)]


def colliding_tuples():
    """The floats 1 and 2**61 have one hash, and so have all tuples of sixteen of them."""
    floats = [b"G" + struct.pack(">d", each) for each in (1, 2**61)]
    keys = [b"("]
    for _ in range(16):
        keys = [key + each for key in keys for each in floats]
    return [key + b"t" for key in keys]


def long_name_in_many_frames():
    frames = [frame("f" * 100_000)] * 50_000
    return pickle.dumps(of_history([entry("alloc", BASE, 512, frames)]))


def many_devices():
    return pickle.dumps({"segments": [], "device_traces": [[entry("oom", 0, 1)]] * 20_000})


NOT_TEXT, NOT_DATA = "a key of a dictionary is not text", "is not for plain data"
CRAFTED = {
    "a deep key": (lambda: dictionary_with([deep_tuple()]), NOT_TEXT),
    "a deep key alone": (lambda: b"\x80\x04}" + deep_tuple() + b"Ns.", NOT_TEXT),
    "a deep key, packed": (lambda: gzip.compress(dictionary_with([deep_tuple()])), NOT_TEXT),
    "a deep key in protocol 0": (lambda: b"\x80\x04(" + deep_tuple() + b"Nd.", NOT_DATA),
    "a deep member of a set": (lambda: b"\x80\x04\x8f(" + deep_tuple() + b"\x90.", NOT_DATA),
    "a shared key": (lambda: dictionary_with([shared_tuple()]), NOT_TEXT),
    "a key shared by DUP": (lambda: dictionary_with([b")" + b"2\x86" * 60]), NOT_DATA),
    "a shared member of a frozenset": (lambda: b"\x80\x04(" + shared_tuple() + b"\x91.", NOT_DATA),
    "colliding numbers": (lambda: dictionary_with(colliding_numbers()), NOT_TEXT),
    "colliding tuples": (lambda: dictionary_with(colliding_tuples()), NOT_TEXT),
    "a huge index": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "numbered out of order"),
    "a huge length": (lambda: b"\x80\x04B\xff\xff\xff\xff.", "truncated"),
    "a long name in many frames": (long_name_in_many_frames, "repeats the same data"),
    "many devices": (many_devices, "it has a device 19999"),
}


@pytest.mark.parametrize("name", CRAFTED)
def test_a_crafted_snapshot_gets_one_line(name, tmp_path):
    make, reason = CRAFTED[name]
    content = make()
    for command in ["html", "-o", "-"], ["replay"]:
        assert reason in refusal_of(tmp_path, content, *command)


def test_addresses_that_make_each_look_up_slow_get_one_line(tmp_path):
    """They fill the slots that a dictionary tries for one address, which is then freed often."""
    mask, slot, addresses = (1 << 16) - 1, 0, []
    while len(addresses) < 40_000:
        addresses.append(slot := (5 * slot + 1) & mask)
    history = [{"action": "alloc", "addr": each} for each in [1 << 16, *addresses]]
    history += [{"action": "free_requested", "addr": 0, "size": 0}] * 300_000
    line = refusal_of(tmp_path, pickle.dumps(of_history(history)), "show", cpu_seconds=10)
    assert "far longer to read" in line


def test_a_few_bytes_that_unpack_to_millions_of_entries_get_one_line(tmp_path):
    start = pickle.dumps(of_history([{"action": "snapshot"}] * 2), 2)
    first, reference, end = start[:-6], start[-6:-4], start[-4:]
    content = bz2.compress(first) + bz2.compress(reference * 100_000) * 200 + bz2.compress(end)
    assert "far longer to read" in refusal_of(tmp_path, content, "show", cpu_seconds=6)


def tensors_shown(folder, content):
    shown = json.loads(capped(folder, content, "show", "--json", status=0).stdout)
    return shown["processes"][0]["devices"][0]["tensors"]


def test_a_long_key_that_is_set_again_and_again_is_read_quickly(tmp_path):
    key = b"X" + struct.pack("<I", 2 * MiB) + b"k" * 2 * MiB + b"\x94"
    segments = opcodes_of("segments") + opcodes_of(
        [{"address": 0, "total_size": 0, "blocks": [{"size": 512, "state": "active_allocated"}]}]
    )
    content = dictionary_with([key, key, *[b"h\x01"] * 200_000])[:-1] + segments + b"s."
    assert tensors_shown(tmp_path, content)["bytes_in_use"] == 512


def test_a_long_native_name_in_many_frames_is_read_quickly(tmp_path):
    frames = [frame("a" * MiB, 0, "??")] * 100_000
    content = pickle.dumps(of_history([entry("alloc", BASE, 512, frames)]))
    assert tensors_shown(tmp_path, content)["bytes_in_use"] == 512


def test_stacks_whose_lines_have_one_hash_are_read_quickly(tmp_path):
    pair = [frame("f", 1), frame("f", 1 + ONE_HASH)]
    stacks = [[pair[at >> bit & 1] for bit in range(13)] for at in range(1 << 13)]
    history = [entry("alloc", 512 * at, 512, each) for at, each in enumerate(stacks)]
    assert tensors_shown(tmp_path, pickle.dumps(of_history(history)))["bytes_in_use"] == 4 * MiB


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_read_as_pickle_reads_it(protocol):
    frames = [frame(f"f{at}") for at in range(1500)]
    numbers = [0, 255, 256, 65535, 65536, -1, 1 << 31, -(1 << 31), 1 << 64, -(1 << 70), 0.1]
    value = {
        "snapshot": training(),
        "numbers": numbers,
        "texts": ["", "é" * 300, "\ud800", *([b"", b"\xff" * 300] if protocol > 2 else [])],
        "tuples": [tuple(range(length)) for length in range(6)],
        "small": [None, True, False, [], {}, [1], {"one": 1}],
        "references": [frames, frames[::-1], frames[:9], frames[:9], [*frames[:9], 1]],
        "wide": {str(at): at for at in range(2500)},
    }
    content = pickle.dumps(value, protocol)
    for each in content, pickletools.optimize(content):
        assert repr(data_pickle.loads(each)) == repr(value)


def test_a_pickle_that_is_cut_anywhere_is_refused():
    content = pickle.dumps(training(steps=1))
    for length in range(len(content)):
        with pytest.raises(ValueError):
            data_pickle.loads(content[:length])


def test_a_sound_snapshot_has_its_figures_and_sites(tmp_path):
    content = pickle.dumps(training())
    tensors = tensors_shown(tmp_path, content)
    assert (tensors["bytes_in_use"], tensors["bytes_in_use_peak"]) == (6 * MiB, 10 * MiB)
    assert capped(tmp_path, content, "export", "--format=folded", status=0).stdout.splitlines() == [
        f"(the backward pass) {4 * MiB}",
        f"<module> at train.py:41;train at train.py:30;forward at modèle.py:12 {6 * MiB}",
    ]


def zip_file(method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        archive.writestr("é.csv", HEADER)
    return packed.getvalue()


def zip_of_a_later_version():
    content = bytearray(zip_file())
    content[content.index(b"PK\x01\x02") + 6] = 99
    return content


def zip_that_asks_for_4_gib():
    usual = b"\x5d" + struct.pack("<I", 8 * MiB)  # LZMA's settings, and the size of its dictionary
    return zip_file(zipfile.ZIP_LZMA).replace(usual, b"\x5d\xff\xff\xff\xff")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: zip_file().replace("é".encode(), b"\xff\xff"), "damaged or cut short"),
        (zip_of_a_later_version, "unpack it first"),
        (zip_that_asks_for_4_gib, "too little memory"),
    ],
    ids=["name", "version", "dictionary"],
)
def test_a_damaged_zip_file_gets_one_line(make, reason, tmp_path):
    for command in "show", "replay":
        assert reason in refusal_of(tmp_path, make(), command)


def test_figures_that_add_up_beyond_the_largest_unit_are_shown_in_it(tmp_path):
    report = json.loads((SAMPLES / "report-format-1-sites.json").read_text())
    report["sites"] = [report["sites"][0] | {"bytes_in_use": 1 << 63}] * 256
    assert "2048.0 EiB" in capped(tmp_path, json.dumps(report).encode(), "show", status=0).stdout


@pytest.mark.parametrize("sizes", [[5 << 40], [1 << 48] * 5], ids=["5 TiB", "1.25 PiB"])
def test_a_trace_of_terabytes_is_replayed_without_the_mapped_pool(sizes, tmp_path):
    rows = [f"1,0:00,allocate,{at:#x},{size},0\n" for at, size in enumerate(sizes, 1)]
    done = capped(tmp_path, "".join([HEADER, *rows]).encode(), "replay", "--json", status=0)
    answers = json.loads(done.stdout)
    assert answers["bytes_in_use_peak"] == sum(sizes)
    assert list(answers["policies"]) == ["adaptive", "exclusive", "off"]
    assert "the mapped pool is left out" in done.stderr
