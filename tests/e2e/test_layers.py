"""Includes point one way, and only `interpose` knows CUDA."""

import re

import pytest

from harness import ROOT

# A folder may include its own headers, and those of the folders after it.
LAYERS = [
    "interpose/api",
    "interpose/hooks",
    "interpose",
    "interpose/ipc",
    "interpose/driver",
    "interpose/host",
    "interpose/settings",
    "report",
    "pools",
]


def includes_in(folder):
    sources = [*(ROOT / folder).glob("*.h"), *(ROOT / folder).glob("*.cpp")]
    assert sources
    pattern = re.compile(r'#include ["<](.*)[">]')
    return [(path.name, name) for path in sources for name in pattern.findall(path.read_text())]


@pytest.mark.parametrize("folder", LAYERS)
def test_includes_point_one_way(folder):
    allowed = LAYERS[LAYERS.index(folder) :]
    ours = [each for each in includes_in(folder) if (ROOT / each[1]).is_file()]
    assert [each for each in ours if each[1].rpartition("/")[0] not in allowed] == []


@pytest.mark.parametrize("folder", LAYERS[LAYERS.index("interpose/host") :])
def test_the_layers_below_the_driver_know_nothing_of_cuda(folder):
    assert [each for each in includes_in(folder) if "cuda" in each[1]] == []


def test_every_folder_of_the_library_is_a_layer():
    tops = {ROOT / folder.partition("/")[0] for folder in LAYERS}
    folders = {path.parent for top in tops for path in top.rglob("*") if path.is_file()}
    assert folders == {ROOT / folder for folder in LAYERS}
