"""`%load_ext spillway` and `%spillway`, in a real IPython kernel."""

import re

import pytest

from harness import ROOT, reports, spillway
from in_pytorch import notebook
from reader import pattern_for

pytestmark = pytest.mark.clients

TOO_LARGE = "model = torch.nn.Linear(10240, 10240, device='cuda')\nprint('finished')"


def test_each_cell_of_the_manual_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/notebooks.md").read_text()
    steps = re.findall(r"(?s)```python\n(# In\[(\d+)\]\n.*?)```\n(?:\n```text\n(.*?)```)?", page)
    assert [int(number) for _, number, _ in steps] == [*range(1, page.count("```python") + 1)]
    outputs = notebook(tmp_path, [cell for cell, _, _ in steps])
    for (cell, _, shown), output in zip(steps, outputs):
        assert re.fullmatch(pattern_for(shown), output["text"]), f"{cell}\n{output['text']}"
    assert not reports(tmp_path)


def test_a_model_that_does_not_fit_fails_alone_and_a_late_load_says_what_to_do(tmp_path):
    cells = ["import torch", TOO_LARGE, "%load_ext spillway", "%spillway", "%spillway now"]
    _, alone, load, look, wrong = (each["text"] for each in notebook(tmp_path, cells))
    assert alone.startswith("OutOfMemoryError") and wrong == "%spillway takes no arguments.\n"
    assert "restart the process or the notebook's kernel" in load and look in load


def test_it_finishes_with_the_extension_and_names_stay_text(browser, tmp_path):
    hostile = "<img src=x onerror=alert(1)> $a$ \x1b[2J"
    cells = ["import spillway, torch", "spillway.enable(report='r.json', stacks=32)"]
    cells += ["%load_ext spillway", "%spillway", f"{TOO_LARGE}\ntoken = 'secret'"]
    cells += [f"named = {{{hostile!r}: torch.ones(1 << 24).cuda()}}  # {hostile}", "%spillway"]
    *_, early, load, _, look = notebook(tmp_path, cells)
    assert "hasn't used the GPU yet" in early["text"] and "finished" in load["text"]
    assert "\x1b" not in look["text"] + look["html"]
    with browser.new_page() as page:
        page.set_content(look["html"])
        text = page.inner_text("body")
        (chart,) = page.locator("img").all()
        assert chart.evaluate("picture => picture.naturalWidth") > 0
    assert 'named["<img src=x onerror=alert(1)> $a$ \\u001b[2J"]' in text
    assert "<module> at Cell In[6]:1: named = {'<img src=x" in text

    # The report that the kernel wrote has the lines of its call sites, and no others.
    shown = spillway(tmp_path, "show", "r.1.json").stdout
    assert "<module> at Cell In[5]:1" in shown and TOO_LARGE.split("\n")[0] in shown
    assert "secret" not in (tmp_path / "r.1.json").read_text()
