"""The manual's commands print what it shows, and its links lead somewhere."""

import functools
import re

import pytest

from harness import BUILD, ROOT, run, spillway, wait_until
from reader import MANUAL, pattern_for, shell_in, steps_in

README = (ROOT / "README.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("tests/*/README.md"), *sorted(ROOT.glob("docs/*.md"))]

# With the mebibytes of each one's device.
TASK_PAGES = {
    "README.md": 512,
    "docs/pytorch.md": 512,
    "docs/llama-cpp.md": 800,
    "docs/jax-tensorflow.md": 256,
    "docs/python.md": 256,
    "docs/pytest.md": 256,
    "docs/leaks.md": 1024,
    "docs/sharing.md": 1024,
    "docs/clusters.md": 1024,
    "docs/watching.md": 256,
}
# These also need an extra's programs.
MARKS = {"docs/jax-tensorflow.md": pytest.mark.frameworks}
# Their figures lag behind the job's by up to a second.
LIVE_COMMANDS = "spillway top", "spillway metrics |"


@pytest.mark.clients
@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=MARKS.get(page, ())) for page in TASK_PAGES]
)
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


@pytest.mark.parametrize(("page", "program"), [("python", "enabled"), ("pytest", "test_model")])
def test_the_code_on_a_page_is_from_the_program_that_its_session_runs(page, program):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())
    assert code in (ROOT / f"tests/in_python/programs/{program}.py").read_text()


def test_only_what_varies_may_differ_from_the_page():
    pattern = pattern_for("pid 4242 after 1.5 s:  8.0 MiB ...\n...\nend")
    assert re.fullmatch(pattern, "pid 7 after 12.0 s: 8.0 MiB in use\n1\n2\nend\n")
    assert not re.fullmatch(pattern, "pid 7 after 12.0 s: 9.0 MiB in use\nend\n")
    assert not re.fullmatch(pattern, "pid 7 after 12.0 s: 8.0 MiB\nend\nmore\n")


def test_every_page_with_a_session_is_typed_in():
    """test_docs_commands.py accounts for the commands in `sh` blocks, which show no output."""
    with_sessions = {str(page.relative_to(ROOT)) for page in PAGES if steps_in(page)}
    assert with_sessions == set(TASK_PAGES)


def test_no_command_is_in_a_kind_of_block_that_no_test_reads():
    for page in MANUAL:
        for kind, text in re.findall(r"(?ms)^ *```([^\n]*)\n(.*?)^ *```", page.read_text()):
            assert kind not in ("bash", "shell", "shell-session", "zsh"), page
            if kind == "console":
                assert text.startswith("$ "), page
            elif kind in ("", "text"):
                assert not re.search(r"(?m)^ *(\$|spillway|make|pip) ", text), page


def options_mentioned_in(text):
    """Each `spillway SUBCOMMAND --option` in inline code, as a pair. Either may be empty."""
    prose = re.sub(r"(?s)```.*?```", "", text)
    for code in re.findall(r"`([^`]+)`", prose):
        # What follows a bare `--`, a pipe or a semicolon belongs to another program.
        calls = re.findall(r"(?:^|[ (])spillway (.*?)(?= -- |[|;)]|$)", " ".join(code.split()))
        for call in calls:
            subcommand = re.match(r"[a-z]*", call)[0]
            for option in re.findall(r"(?<!\S)--?[a-z][\w-]*", call) or [""]:
                yield subcommand, option


def test_options_are_found_in_inline_code_only():
    text = """`spillway run --a=1
        -b 2 -- python -c x`, `spillway top | grep -v x`, `pip --d` and `$(spillway --prefix)`.
        ```sh
        spillway show --e
        ```"""
    expected = [("run", "--a"), ("run", "-b"), ("top", ""), ("", "--prefix")]
    assert list(options_mentioned_in(text)) == expected


def test_each_subcommand_and_option_in_the_text_exists(tmp_path):
    @functools.cache
    def options_of(subcommand):
        """Those that its help lists, and not those that it only mentions. It must exist."""
        text = spillway(tmp_path, *subcommand.split(), "--help").stdout
        entries = " ".join(re.findall(r"(?m)^  (-\S+(?: \S+)*)", text))
        return re.findall(r"(?<!\S)--?[a-z][\w-]*", entries)

    mentions = [(page, *each) for page in MANUAL for each in options_mentioned_in(page.read_text())]
    assert any(option for _, _, option in mentions)
    for page, subcommand, option in mentions:
        assert option in ["", *options_of(subcommand)], f"{page.name}: spillway {subcommand}"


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
