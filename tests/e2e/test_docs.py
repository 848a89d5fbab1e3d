"""The README's session is what a user sees, and the manual's links lead somewhere."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import BUILD, PROGRAMS, ROOT, run

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "tests/sim/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pattern_for(shown):
    """`...` stands for any lines, or for any part of one."""
    lines = [
        r"(.*\n)*"
        if line == "..."
        else ".*".join(map(re.escape, re.split(r" *\.\.\. *", line))) + "\n"
        for line in shown.splitlines()
    ]
    return "".join(lines)


def test_the_readmes_session_prints_what_it_shows(tmp_path):
    shutil.copy(PROGRAMS / "outgrow", tmp_path / "program")
    (session,) = re.findall(r"(?s)```console\n(.*?)```", README)
    steps = [step.split("\n", 1) for step in re.split(r"(?m)^\$ ", session)[1:]]
    assert len(steps) == 3
    variables = {"PATH": f"{BUILD}/bin:{Path(sys.executable).parent}:/usr/bin:/bin", "mib": 256}
    for command, shown in steps:
        done = run(["sh", "-c", f"{command} 2>&1"], tmp_path, None, preload=False, **variables)
        assert re.fullmatch(pattern_for(shown), done.stdout), done.stdout


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (file, anchor)


def test_the_readme_links_every_page():
    assert [
        page for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in README
    ] == []
