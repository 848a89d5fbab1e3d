"""Each job of known cause gets its verdict, and its healthy twin follows that verdict's advice."""

import re

import pytest

from cases import CASES, HOLDERS, MARKS
from harness import spillway, verdict_in
from judging import causes_named_in

each_case = pytest.mark.parametrize(
    "case", [pytest.param(each, id=each.name, marks=MARKS[each.kind]) for each in CASES]
)


def assert_verdict(case, cause, folder, done):
    verdict, shown = verdict_in(folder), spillway(folder, "show", "r.json").stdout
    assert verdict["cause"] == cause, shown
    assert causes_named_in(shown) == [cause], shown
    assert ("No growth" not in shown) or cause not in ("leak", "accumulation")
    assert "with -g" not in shown and "twice as long" not in shown
    if peak := re.search(r"peak (\d+)", done.stdout):
        assert verdict["bytes_needed"] == pytest.approx(int(peak[1]), rel=0.02)
        assert sum(verdict["roles"].values()) == verdict["bytes_needed"]
    if cause != "unknown" or case.cause == "leak":
        spillway(folder, "check", "r.json", status=int(cause in ("leak", "unknown")))
    if cause not in ("none", "unknown") and case.line():
        assert case.line() in [(each["file"], each["line"]) for each in verdict["frames"]], shown
    if cause != "none" and case.cause in ("leak", "accumulation") and case.kind != "native":
        assert re.match(r"\w+", verdict["holders"][0]["path"])[0] == HOLDERS[case.name], shown
        assert f"Holder: {HOLDERS[case.name]}" in shown
    return verdict


@each_case
def test_with_default_settings_the_verdict_is_right_and_its_advice_makes_the_job_fit(
    case, tmp_path
):
    done = case.run(tmp_path / "faulty", report="r.json")
    assert "spills to" in done.stderr
    assert verdict_in(tmp_path / "faulty", "r.1.json")["missing"] != "the driver's reason"
    if case.needs_all_stacks:
        verdict = assert_verdict(case, "unknown", tmp_path / "faulty", done)
        assert verdict["missing"] == "stacks" and "--stacks 32" in verdict["advice"]
        done = case.run(tmp_path / "faulty", report="r.json", stacks=32)
    verdict = assert_verdict(case, case.cause, tmp_path / "faulty", done)

    words, settings = case.followed(verdict["advice"])
    case.run(tmp_path / "alone", words, preload=False, **settings)
    done = case.run(tmp_path / "healthy", words, report="r.json", **settings)
    if case.needs_all_stacks:
        assert verdict_in(tmp_path / "healthy")["cause"] in ("none", "unknown")
        done = case.run(tmp_path / "healthy", words, report="r.json", stacks=32, **settings)
    assert_verdict(case, "none", tmp_path / "healthy", done)


@each_case
def test_with_stacks_from_the_start_the_verdict_is_the_same(case, tmp_path):
    done = case.run(tmp_path, report="r.json", stacks=32)
    assert re.search(case.advice, assert_verdict(case, case.cause, tmp_path, done)["advice"])


@pytest.mark.verdicts
@pytest.mark.parametrize("name", ["trainer_gathers_logits", "summed_validation_loss"])
def test_a_loop_that_ends_on_a_refusal_is_an_accumulation_and_not_fragmentation(name, tmp_path):
    (case,) = (each for each in CASES if each.name == name)
    case.run(tmp_path, report="r.json", spill="off", stacks=32, status=1)
    assert verdict_in(tmp_path)["cause"] == "accumulation"
    assert "may need more" in spillway(tmp_path, "show", "r.json").stdout


@pytest.mark.verdicts
@pytest.mark.parametrize("stacks", ["auto", 32])
def test_the_roles_are_the_bytes_that_the_model_has(stacks, tmp_path):
    """Its peak is in Adam's step, which holds two values and a temporary for each parameter."""
    (case,) = (each for each in CASES if each.name == "large_model")
    case.run(tmp_path, report="r.json", stacks=stacks)
    roles, weights = verdict_in(tmp_path)["roles"], 24 * 1025 * 1024 * 4
    workspace = 10 << 20 if stacks == "auto" else 0  # cuBLAS's can't be told without its stack.
    for role, count in {"parameters": 1, "gradients": 1, "optimizer": 3, "activations": 0}.items():
        assert roles[role] == pytest.approx(count * weights, abs=workspace + (1 << 20)), role
