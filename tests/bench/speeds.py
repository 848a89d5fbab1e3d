"""Modelled speeds of jobs that outgrow their device, beside a roomy device.

None of these figures was measured on a GPU. tests/sim/README.md describes the model.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from operator import attrgetter
from statistics import geometric_mean

from spillway.render import terminal
from timed_jobs import ALLOCATORS, GROUPS
from timed_runs import (
    BEST,
    CARDS,
    MANAGED,
    PACES,
    Case,
    Run,
    device_bytes,
    recovery,
    roomy_case,
    roomy_steps,
    run_case,
)
from timed_runs import JobFailed as JobFailed

PLACEMENTS = "order", "auto", "use", MANAGED, BEST
RATIOS = ("auto", "order"), ("use", "order"), ("use", BEST)

# For each case, its run under each placement.
Runs = dict[Case, dict[str, Run]]


def run_all(cases: Sequence[Case], placements: Sequence[str]) -> Runs:
    """Modelled times don't depend on the machine's load, so this uses every core."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        list(pool.map(roomy_steps, dict.fromkeys(map(roomy_case, cases))))
        runs = {
            case: {each: pool.submit(run_case, case, each) for each in placements} for case in cases
        }
        return {case: {each: runs[case][each].result() for each in placements} for case in cases}
    finally:
        pool.shutdown(cancel_futures=True)


def name_of(case: Case) -> str:
    words = [case.job] if case.job == "spike" else [case.job, f"{case.outgrown_by:g}"]
    words += [each for each in (case.allocator, case.pace) if each not in ("native", "steady")]
    return ", ".join(words)


def print_steps(runs: Runs) -> None:
    for case, by_placement in runs.items():
        for placement, each in by_placement.items():
            print(f"\n{name_of(case)} under {placement}, on {device_bytes(case) >> 20} MiB")
            print("step  modelled end, s   length, s  speed  on the host  moved, MiB")
            end = 0.0
            for number, step in enumerate(each.steps, 1):
                end += step.seconds
                print(
                    f"{number:4} {end:16.3f} {step.seconds:11.3f}"
                    f" {step.roomy_seconds / step.seconds:6.3f}"
                    f" {step.share_on_host:12.1%} {step.moved >> 20:11}"
                )
            print(each.stderr, end="")


def print_speeds(title: str, runs: Runs, speed_of: Callable[[Run], float]) -> None:
    figures = {}
    for case, by_placement in runs.items():
        speeds = {placement: speed_of(each) for placement, each in by_placement.items()}
        ratios = {f"{a}/{b}": speeds[a] / speeds[b] for a, b in RATIOS if {a, b} <= set(speeds)}
        figures[case] = speeds | ratios
    columns = list(next(iter(figures.values())))

    def row(
        name: str, cases: Collection[Case], combine: Callable[[list[float]], float]
    ) -> list[str]:
        return [name, *(f"{combine([figures[each][at] for each in cases]):.3f}" for at in columns)]

    rows = [row(name_of(case), [case], min) for case in runs]
    sizes = sorted({case.outgrown_by for case in runs})
    if 1 < len(sizes) < len(runs):
        for size in sizes:
            cases = [case for case in runs if case.outgrown_by == size]
            rows.append(row(f"geometric mean, {size:g}", cases, geometric_mean))
    if len(runs) > 1:
        rows += [row("geometric mean", runs, geometric_mean), row("lowest", runs, min)]
    terminal.table([f"{title}: job, outgrown by", *columns], rows)


def print_recoveries(runs: Runs) -> None:
    def describe(spike: Run) -> str:
        if (taken := recovery(spike)) is None:
            return f"never ({spike.steps[-1].share_on_host:.1%} stays)"
        return f"{taken.steps} step{'s' * (taken.steps != 1)}, {taken.seconds:.1f} s"

    rows = [[name_of(case), *map(describe, each.values())] for case, each in runs.items()]
    title = "Modelled time after a spike until nothing in use is on the host"
    terminal.table([title, *next(iter(runs.values()))], rows)


def print_group(cases: Sequence[Case], placements: Sequence[str], is_verbose: bool = False) -> None:
    """The cases must be of one group and one card."""
    spikes = [case for case in cases if case.job == "spike"]
    runs = run_all([case for case in cases if case not in spikes], placements)
    of_spillway = [each for each in placements if each not in (MANAGED, BEST)]
    spike_runs = run_all(spikes if of_spillway else [], of_spillway)
    if is_verbose:
        print_steps(runs | spike_runs)
    if runs:
        title = GROUPS[cases[0].group].title
        print(f"\nModelled speeds of {title} on the {cases[0].card}, where a roomy device is 1")
        print_speeds("Once settled", runs, attrgetter("settled_speed"))
        print_speeds("The whole run", runs, attrgetter("whole_speed"))
    if spike_runs:
        print_recoveries(spike_runs)
    sys.stdout.flush()


def cases_of(group: str, options: argparse.Namespace) -> list[Case]:
    jobs = options.jobs or [name for name, job in GROUPS[group].jobs.items() if job.is_usual]
    if group == "pytorch" and not options.jobs:
        jobs.append("spike")
    cases = []
    for job in jobs:
        sizes = options.outgrown_by or GROUPS[group].outgrown_by
        allocators = (group == "pytorch" and options.allocators) or ["native"]
        if job == "spike":  # It has one size of device, and by default every allocator.
            sizes, allocators = sizes[:1], options.allocators or list(ALLOCATORS)
        rest = options.steps, options.seed, tuple(options.set)
        cases += [
            Case(group, job, size, options.card, allocator, pace, *rest)
            for allocator, pace, size in product(allocators, options.paces, sizes)
        ]
    return cases


def print_groups(options: argparse.Namespace) -> None:
    for name in [options.group] if options.group else GROUPS:
        group = GROUPS[name]
        if group.needs.exists():
            print_group(cases_of(name, options), options.placements, options.verbose)
            continue
        lack = f"{group.title} is not installed; `make {group.goal_that_installs_it}` does that"
        if options.group:
            raise JobFailed(lack)
        print(f"bench: {lack}", file=sys.stderr)


def print_for_bench(is_brief: bool) -> None:
    brief = ["recorded", "wide_layers", "--steps=6"]
    print_groups(parse(brief if is_brief else []))


def _words_among(allowed: Collection[str]) -> Callable[[str], list[str]]:
    def words(text: str) -> list[str]:
        if not set(text.split(",")) <= set(allowed):
            raise argparse.ArgumentTypeError(f"it takes any of {','.join(allowed)}")
        return text.split(",")

    return words


def _ratios(text: str) -> list[float]:
    try:
        ratios = [float(each) for each in text.split(",")]
    except ValueError:
        ratios = []
    if not ratios or not all(0.1 <= each <= 10 for each in ratios):
        raise argparse.ArgumentTypeError("it takes numbers from 0.1 to 10, such as 1.2,1.5")
    return ratios


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("it takes NAME=VALUE")
    return name, value


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("group", nargs="?", choices=list(GROUPS), help="default: each that is installed")
    add("jobs", nargs="*", metavar="JOB", help="default: the group's usual jobs")
    for option, allowed, default in (
        ("--placements", PLACEMENTS, PLACEMENTS),
        ("--allocators", ALLOCATORS, None),
        ("--paces", PACES, ["steady"]),
    ):
        add(option, type=_words_among(allowed), default=default, help=f"of {','.join(allowed)}")
    add("--outgrown-by", type=_ratios, metavar="RATIOS", help="the job's peak / the device")
    add("--card", choices=list(CARDS), default="rtx4090")
    add("--steps", type=terminal.positive, metavar="N", help="default: each job's own number")
    add("--seed", type=int, default=0, help="for the noisy pace")
    add("--set", type=_variable, action="append", default=[], metavar="NAME=VALUE")
    add("--verbose", action="store_true", help="print each step, and each job's stderr")
    options = parser.parse_intermixed_args(words)
    for job in options.jobs:
        if job not in (known := GROUPS[options.group].jobs):
            parser.error(f"{options.group} has no job {job}, only {', '.join(known)}")
    return options


if __name__ == "__main__":
    try:
        print_groups(parse(sys.argv[1:]))
    except JobFailed as error:
        sys.exit(f"bench: {error}")
