"""Includes point one way: interpose, then report, then pools. Only interpose knows CUDA."""

import re

import pytest

from harness import ROOT


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("pools", "interpose/|report/|tests/|cuda"),
        ("report", "interpose/|tests/|cuda"),
        ("interpose", "tests/"),
    ],
)
def test_includes_point_one_way(folder, forbidden):
    sources = [path for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert sources
    include = re.compile(f'#include ["<]({forbidden})')
    assert [path.name for path in sources if include.search(path.read_text())] == []
