"""The page of `spillway html`, in headless Chromium."""

import json

import pytest

from harness import PROGRAMS, SAMPLES, MiB, exit_report, play, run, spillway
from page import expect, frame, hover, opened, plot_of, point_in
from solver import run_ranks
from test_causes import fragmentation
from test_reading import hostile_report

pytestmark = pytest.mark.clients


def test_each_chart_answers_a_hover_and_zooms(browser, tmp_path):
    run_ranks(tmp_path, [4000], mib=250)
    with opened(browser, tmp_path, "r0.json") as page:
        expect(page.locator("#findings")).to_contain_text("This is a leak")
        label = hover(page, "timeline", plot_of(page, "timeline"))
        for series in "live, most", "reserved", "spilled":
            expect(label).to_contain_text(series)
        expect(hover(page, "peak", frame(page, "peak", "load_mesh"))).to_contain_text("96.0 MiB")
        expect(hover(page, "leaks", frame(page, "leaks", "record_residual"))).to_contain_text(
            "125.0 MiB, 100.0%"
        )
        expect(page.locator("#streams")).to_be_hidden()  # One stream has nothing to compare with.

        def seconds_shown():
            start, end = page.evaluate("document.getElementById('timeline').layout.xaxis.range")
            return end - start

        whole = seconds_shown()
        page.mouse.move(*point_in(plot_of(page, "timeline"), 0.4, 0.5))
        page.mouse.down()
        page.mouse.move(*point_in(plot_of(page, "timeline"), 0.6, 0.5), steps=5)
        page.mouse.up()
        assert seconds_shown() == pytest.approx(0.2 * whole, rel=0.05)

        assert frame(page, "peak", "load_mesh").bounding_box()["width"] < 500
        hover(page, "peak", frame(page, "peak", "load_mesh"))
        page.mouse.click(*point_in(frame(page, "peak", "load_mesh"), 0.5, 0.5))
        expect(page.locator("#peak .iciclelayer")).not_to_contain_text("record_residual")
        assert frame(page, "peak", "load_mesh").bounding_box()["width"] > 1000


def test_it_leads_with_the_verdict_and_a_click_shows_what_was_held_then(browser, tmp_path):
    run(
        [PROGRAMS / "known_causes", "frames_of_a_clip"],
        tmp_path,
        mib=256,
        stacks=8,
        report="r.json",
    )
    leading = spillway(tmp_path, "show", "r.json").stdout.split("\n\n")[1:3]
    timeline = exit_report(tmp_path)["timeline"]
    with opened(browser, tmp_path, "r.json") as page:
        said = page.locator("#verdict p").all_inner_texts()
        assert said == [line.strip() for each in leading for line in each.splitlines()]
        expect(page.locator("#timeline")).to_contain_text("the device's size, 256.0 MiB")
        for chart in "moment", "grown", "leaks", "pinned", "tensors":
            expect(page.locator(f"#{chart}")).to_be_hidden()

        def click_at(sample):
            start, end = page.evaluate("document.getElementById('timeline').layout.xaxis.range")
            across = (sample["seconds"] - start) / (end - start)
            hover(page, "timeline", plot_of(page, "timeline"), across)
            page.mouse.click(*point_in(plot_of(page, "timeline"), across, 0.5), delay=50)

        click_at(next(each for each in timeline if each["bytes_in_use"] > 300 * MiB))
        expect(page.locator("#moment")).to_contain_text("frames.push_back(device_array(8 * MiB));")
        page.select_option("#period", index=1)
        expect(page.locator("#moment")).to_contain_text("const CUdeviceptr model")
        expect(page.locator("#moment")).not_to_contain_text("frames.push_back")

        page.fill("#search", "FRAMES.push")
        expect(page.get_by_text("of which 320.0 MiB matches the search")).to_be_visible()
        expect(page.get_by_text("of which 0 B matches the search")).to_be_visible()


def test_a_long_stretch_with_no_sample_answers_a_hover_too(browser, tmp_path):
    report = json.loads((SAMPLES / "report-format-1-sites.json").read_text())
    report["timeline"][-1]["seconds"] = report["process"]["seconds"] = 1000
    (tmp_path / "r.json").write_text(json.dumps(report))
    with opened(browser, tmp_path, "r.json") as page:
        expect(hover(page, "timeline", plot_of(page, "timeline"), 0.7)).to_contain_text("reserved")


def test_the_page_map_shows_fragmentation(browser, tmp_path):
    play(fragmentation, tmp_path, mib=256, spill="off", report="r.json")
    with opened(browser, tmp_path, "r.1.json") as page:
        expect(hover(page, "pages", plot_of(page, "pages"), 0.3, 0.51)).to_contain_text(
            "adaptive: 2.0 MiB of 4.0 MiB in use"
        )
        rows = page.evaluate("document.getElementById('pages').data[0].z")
        assert rows == [[0] * 32 + [9] * 32] * 50
        expect(page.get_by_text("--stacks 32` records call sites")).to_be_visible()


def test_a_job_has_a_view_of_all_its_ranks_and_one_of_each_report(browser, tmp_path):
    with opened(browser, tmp_path, *run_ranks(tmp_path, [80, 4000, 80], mib=250)) as page:
        expect(page.locator("#findings")).to_contain_text("The outlier is rank 1")
        expect(page.locator("#timeline .scatterlayer .trace")).to_have_count(3)
        expect(page.locator("#view option")).to_have_count(5)
        page.select_option("#view", index=3)
        expect(page.locator("#view option:checked")).to_contain_text("rank 1; spill report")
        expect(page.locator("#live")).to_contain_text("record_residual")
        expect(page.locator("#leaks")).to_be_hidden()


def test_a_report_of_the_first_release_draws_what_it_has(browser, tmp_path):
    with opened(browser, tmp_path, SAMPLES / "report-format-1.json") as page:
        expect(page.locator("#streams")).to_contain_text("thread 2 (loader) on device 0")
        expect(hover(page, "streams", plot_of(page, "streams"), 0.1, 0.25)).to_contain_text(
            "blocks"
        )
        expect(page.locator("#timeline")).to_be_hidden()


def test_hostile_names_stay_text(browser, tmp_path):
    with opened(browser, tmp_path, hostile_report(tmp_path)) as page:
        start = '</script><img src=x onerror="document.title=1">'
        for part in "#command", "#findings", "#view", "#peak":
            expect(page.locator(part)).to_contain_text(start)
        expect(page.locator("#streams")).to_contain_text(r"</script>\x1b[2J")
        label = hover(page, "peak", page.locator("#peak .slice path").last)
        for text in start, r"%{x} @DATA@\x1b[2J", r"<b>\x1b[2J;":
            expect(label).to_contain_text(text)
        assert page.title() == "Spillway report" and page.locator("img, b").count() == 0
