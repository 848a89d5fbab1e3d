"""The jobs whose speed speeds.py models, and how each is started on the simulator."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from measure import BUILD
from use_traces import MODELS, OTHERS, OUTGROWN_BY, OWN

TESTS = Path(__file__).resolve().parents[1]
SIMULATOR = BUILD / "tests/sim"
CLIENTS = BUILD / "clients"
PYTORCH = BUILD / "deps/pytorch/bin/python"

# The values of PYTORCH_CUDA_ALLOC_CONF.
ALLOCATORS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}


class Job(NamedTuple):
    command: Callable[[int], list[object]]  # It takes the number of steps.
    steps: int
    is_usual: bool = True  # The others run only when they are named.


class Group(NamedTuple):
    title: str
    jobs: dict[str, Job]
    outgrown_by: tuple[float, ...]
    variables: dict[str, object]
    needs: Path
    goal_that_installs_it: str


def _pytorch(name: str, steps: int = 12, is_usual: bool = True) -> Job:
    script = TESTS / "pytorch/use_jobs.py"
    return Job(lambda steps: [PYTORCH, script, "time", name, steps], steps, is_usual)


def _llama(program: str, *options: object) -> list[object]:
    shared = "-m", CLIENTS / "model.gguf", "-ngl", 99, "-t", 1, "--no-warmup"
    return [CLIENTS / "llama/bin" / program, *shared, *options]


def _decoding(context: int, prompt: str = "hello") -> Job:
    """Each step makes one token. A long prompt adds a step for every 512 of its characters."""
    options = "-c", context, "-p", prompt, "-no-cnv", "--ignore-eos", "--fit", "off", "--temp", 0
    return Job(lambda steps: _llama("llama-completion", *options, "-n", steps), 480)


def _prompts(steps: int) -> list[object]:
    """Each prompt takes four steps of 512 tokens."""
    return _llama("llama-bench", "-p", 2048, "-n", 0, "-r", max(1, steps // 4))


def _recorded(path: Path) -> Job:
    return Job(lambda steps: [sys.executable, TESTS / "bench/use_replay.py", path, steps], 40)


_TRAINING = "large_batch accumulation frozen checkpointed wide_layers distillation experts"

GROUPS = {
    "pytorch": Group(
        "real PyTorch",
        {
            **{name: _pytorch(name) for name in _TRAINING.split()},
            "varying_lengths": _pytorch("varying_lengths", 32),
            "generation": _pytorch("generation", 40, is_usual=False),
            "stencil": _pytorch("stencil", is_usual=False),
            "spike": _pytorch("spike", 66, is_usual=False),
        },
        OUTGROWN_BY,
        {"LD_LIBRARY_PATH": f"{BUILD}/tests/pytorch:{SIMULATOR}"},
        BUILD / "tests/pytorch/libcudart.so.13",
        "pytorch",
    ),
    "llama": Group(
        "real llama.cpp",
        {
            **{f"decode_{context}": _decoding(context) for context in (512, 2048, 4096, 8192)},
            "prompt": Job(_prompts, 60),
            "prompt_then_decode": _decoding(4096, "x" * 3000),
        },
        (1.05, *OUTGROWN_BY),
        {
            "LD_LIBRARY_PATH": f"{CLIENTS}/lib:{SIMULATOR}",
            "LD_PRELOAD": CLIENTS / "ggml_truth.so",
            "SIMCUDA_CUBINS": CLIENTS / "llama/cubins",
            "SIMCUDA_EVERY_NAME": 1,
            "GGML_NO_BACKTRACE": 1,
        },
        CLIENTS / "lib/linked-for-llama",
        "llama-client",
    ),
    "recorded": Group(
        "recorded jobs",
        {
            path.name.partition(".")[0]: _recorded(path)
            for folder in (OWN, MODELS, OTHERS)
            for path in sorted(folder.glob("*.txt.xz"))
        },
        OUTGROWN_BY,
        # Spillway doesn't pool PyTorch's segments, which these traces consist of.
        {"LD_LIBRARY_PATH": SIMULATOR, "SPILLWAY_POOL": "off"},
        SIMULATOR / "libcuda.so.1",
        "speeds",
    ),
}
