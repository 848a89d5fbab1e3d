"""Includes point one way, only `interpose` knows CUDA, and each class keeps to itself."""

import re
from collections import defaultdict

import pytest

from harness import ROOT

# A folder may include its own headers, and those of the folders after it.
LAYERS = [
    "interpose/api",
    "interpose/loader",
    "interpose/hooks/cuda",
    "interpose/hooks/frameworks",
    "interpose/hooks/libc",
    "interpose/hooks",
    "interpose/process",
    "interpose/callers",
    "interpose/ipc",
    "interpose/sharing",
    "interpose/native",
    "interpose/spill",
    "interpose/backends",
    "interpose/sync",
    "interpose/driver",
    "interpose/settings",
    "report/triggers",
    "report/output",
    "report/stacks",
    "report/base",
    "pools/replay",
    "pools",
    "pools/policy",
    "pools/residency",
    "pools/heat",
    "pools/heap",
    "pools/suballoc",
    "pools/stats",
    "pools/core",
    "pools/base",
]

# The same holds for the imports of the command's packages.
PACKAGES = ["commands", "render", "analysis", "readers", "model"]


def sources_in(*folders):
    sources = {
        path: path.read_text()
        for folder in folders
        for path in [*(ROOT / folder).glob("*.h"), *(ROOT / folder).glob("*.cpp")]
    }
    assert sources
    return sources


def matches_in(pattern, *folders):
    return [
        (path.name, found)
        for path, text in sources_in(*folders).items()
        for found in re.findall(pattern, text, re.MULTILINE)
    ]


def includes_in(folder):
    return matches_in(r'#include ["<](.*)[">]', folder)


@pytest.mark.parametrize("folder", LAYERS)
def test_includes_point_one_way(folder):
    allowed = LAYERS[LAYERS.index(folder) :]
    ours = [each for each in includes_in(folder) if (ROOT / each[1]).is_file()]
    assert [each for each in ours if each[1].rpartition("/")[0] not in allowed] == []


@pytest.mark.parametrize("folder", LAYERS[LAYERS.index("interpose/settings") :])
def test_the_layers_below_the_driver_know_nothing_of_cuda(folder):
    assert [each for each in includes_in(folder) if "cuda" in each[1]] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_the_commands_imports_point_one_way(package):
    texts = [path.read_text() for path in (ROOT / "scripts/spillway" / package).glob("*.py")]
    imported = set(re.findall(r"from \.\.(\w+)", "".join(texts)))
    assert texts and not imported & set(PACKAGES[: PACKAGES.index(package)])


def test_every_folder_of_the_library_is_a_layer():
    tops = {ROOT / folder.partition("/")[0] for folder in LAYERS}
    folders = {path.parent for top in tops for path in top.rglob("*") if path.is_file()}
    assert folders == {ROOT / folder for folder in LAYERS}


def test_no_class_has_a_friend_or_methods_in_two_source_files():
    assert matches_in(r"^\s*friend\b", *LAYERS) == []
    files = defaultdict(set)
    for name, owner in matches_in(r"^(?![\s/#])(?:[^(=\n]* [*&]?)?([A-Z]\w+)::[\w:~]+\(", *LAYERS):
        files[owner].add(name)
    assert files["Mover"] == {"mover.cpp"}
    assert {owner: names for owner, names in files.items() if len(names) > 1} == {}


def test_no_policy_names_a_kind_of_pool():
    kinds = r"\b(PoolKind::\w+|Pooling::\w+|(?:Slice|Exclusive|Mapped)Pool)\b"
    assert matches_in(kinds, "pools/suballoc")
    assert matches_in(kinds, "pools/residency", "pools/policy", "pools") == []


def test_only_the_router_knows_the_backend_of_the_async_pool():
    pools = LAYERS[LAYERS.index("pools/replay") :]
    assert {name for name, _ in matches_in(r"(\.|Backend\* )driver_pool\b", *pools)} == {
        "backend.h",
        "router.cpp",
    }


def test_only_the_mover_starts_a_move_or_records_one():
    calls = matches_in(r"(?:\.|->)(?:start_move|begin_move|end_move)\(", *LAYERS)
    assert {name for name, _ in calls} == {"mover.cpp"}
