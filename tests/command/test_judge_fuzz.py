"""Whatever figures a well-formed report has, the judge gives a verdict and puts it into words."""

import argparse
import json
import os
import random

from harness import SAMPLES, command_without_cuda, run

CASES = int(os.environ.get("JUDGE_FUZZ_CASES", 150))
KEPT_AS_THEY_ARE = {"format", "stack", "frames", "frame_table", "device", "ordinal", "pages"}


def spoilt(value, chance, rate):
    if isinstance(value, dict):
        return {
            name: each if name in KEPT_AS_THEY_ARE else spoilt(each, chance, rate)
            for name, each in value.items()
        }
    if isinstance(value, list):
        items = [spoilt(each, chance, rate) for each in value]
        return (
            sorted(items)
            if all(type(each) is int for each in items) and chance.random() < 0.5
            else items
        )
    if type(value) is int and chance.random() < rate:
        return chance.choice([0, 1, value // 2, value * 2, chance.randrange(1 << 32), 1 << 60])
    return value


def shorten(history, periods):
    for owner in history, *history["stacks"]:
        for name in {
            "seconds",
            "allocations",
            "bytes_low",
            "blocks_low",
            "bytes_at_period_peak",
        } & set(owner):
            del owner[name][periods:]


def judge_spoilt_reports(cases):
    from spillway.analysis.sites import Sites
    from spillway.analysis.verdict import judge
    from spillway.readers.report_file import read_report
    from spillway.render.findings import all_findings

    sample, causes = json.loads((SAMPLES / "report-format-1-histories.json").read_text()), set()
    for seed in range(cases):
        chance = random.Random(seed)
        report = spoilt(sample, chance, chance.choice([0.01, 0.1, 0.5, 1]))
        report["reason"] = chance.choice(["exit", "term", "spill"])
        report["events"][0]["kind"] = chance.choice(["spill", "oom"])
        tensors = report["devices"][0]["tensors"]
        shorten(tensors["stack_history"], chance.choice([1, 2, 9, 17, 32, 32, 32]))
        del tensors["timeline"][chance.choice([0, 1, 5, 256, 256, 256]) :]
        with open("r.json", "w") as file:
            file.write(json.dumps(report))
        judgement = judge(read_report("r.json"))
        sites = Sites([judgement.report], argparse.Namespace(all_frames=False, binaries=[]))
        assert all_findings(judgement, sites), seed
        causes.add(judgement.verdict.cause)
    print(len(causes))


def test_spoilt_figures_get_some_verdict(tmp_path):
    command = command_without_cuda(judge_spoilt_reports, CASES)
    assert int(run(command, tmp_path, preload=False, timeout=600).stdout) >= 4
