"""The manual's commands print what it shows, and its links lead somewhere."""

import re

import pytest

from harness import BUILD, ROOT, run, wait_until
from reader import pattern_for, shell_in, steps_in

README = (ROOT / "README.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("tests/*/README.md"), *sorted(ROOT.glob("docs/*.md"))]

# With the mebibytes of each one's device.
TASK_PAGES = {
    "README.md": 512,
    "docs/pytorch.md": 512,
    "docs/leaks.md": 1024,
    "docs/sharing.md": 1024,
    "docs/clusters.md": 1024,
    "docs/watching.md": 256,
}
# Their figures lag behind the job's by up to a second.
LIVE_COMMANDS = "spillway top", "spillway metrics |"


@pytest.mark.clients
@pytest.mark.parametrize("page", TASK_PAGES)
def test_each_command_prints_what_its_page_shows(page, tmp_path):
    steps = steps_in(ROOT / page)
    commands = "\n".join(command for command, _ in steps)
    assert "spillway " in commands
    with shell_in(tmp_path, commands, TASK_PAGES[page]) as shell:
        for command, shown in steps:

            def is_as_shown(command=command, shown=shown):
                print(output := shell.type(command, shown))
                return re.fullmatch(pattern_for(shown), output)

            if command.startswith(LIVE_COMMANDS):
                wait_until(is_as_shown)
            else:
                assert is_as_shown(), command


def test_only_what_varies_may_differ_from_the_page():
    pattern = pattern_for("pid 4242 after 1.5 s:  8.0 MiB ...\n...\nend")
    assert re.fullmatch(pattern, "pid 7 after 12.0 s: 8.0 MiB in use\n1\n2\nend\n")
    assert not re.fullmatch(pattern, "pid 7 after 12.0 s: 9.0 MiB in use\nend\n")
    assert not re.fullmatch(pattern, "pid 7 after 12.0 s: 8.0 MiB\nend\nmore\n")


def test_every_other_command_is_run_elsewhere():
    """test_installing.py runs the first three, and `.ci/run` the last two."""
    blocks = [re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text()) for page in TASK_PAGES]
    lines = [line for page in blocks for block in page for line in block.splitlines()]
    commands = [line.partition("#")[0].strip() for line in lines]
    assert len(commands) == 5 and README.count("```sh") == 2
    assert set(commands[3:]) <= set((ROOT / ".ci/run").read_text().splitlines())


def test_what_the_demo_says_to_type_next_works(tmp_path):
    output = run([ROOT / "scripts/demo", BUILD], tmp_path, preload=False).stdout
    advice = re.findall(r"(?m)^  (\S.*)", output.partition("\nNext")[2])
    (on_simulator,) = (line for line in advice if "SIMCUDA_MIB" in line)
    assert "pip install ." in advice
    (tmp_path / "program").symlink_to(BUILD / "tests/outgrow")
    done = run(["sh", "-c", on_simulator], tmp_path, preload=False, LD_LIBRARY_PATH="")
    assert "spills to host memory" in done.stderr and "every byte read back" in done.stdout


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (file, anchor)


def test_the_readme_links_every_page():
    assert [
        page for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in README
    ] == []


def test_the_page_on_testing_lists_every_folder_of_tests():
    listed = re.findall(r"(?m)^\| `tests/(\w+)` \|", (ROOT / "docs/testing.md").read_text())
    folders = {path.parent.name for path in ROOT.glob("tests/*/*") if path.is_file()}
    assert set(listed) == folders - {"__pycache__"}
