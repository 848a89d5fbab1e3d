"""Jobs whose cause is known, how to run them, and how to follow the advice that they get."""

import re
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

import stand_ins
from harness import PROGRAMS, ROOT, run
from test_pytorch import job as pytorch_job

HERE = Path(__file__).parent
SOURCES = {
    "native": ROOT / "tests/clients/known_causes.cpp",
    "pytorch": HERE / "pytorch_jobs.py",
    "jax": HERE / "jax_jobs.py",
}
MARKS = {
    "native": [],
    "pytorch": [pytest.mark.verdicts],
    "llama": [pytest.mark.verdicts],
    "jax": [pytest.mark.frameworks],
}
LLAMA = ["llama-completion", "-m", stand_ins.CLIENTS / "model.gguf", "-t", "1", "-n", "8"]
LLAMA += ["-p", "a", "--fit", "off", "-no-cnv", "--no-warmup"]


class Case(NamedTuple):
    kind: str
    name: str
    mib: int  # the device's size
    cause: str
    advice: str  # a pattern; its group, if it has one, is the figure for following it
    words: tuple = ()  # the job's arguments, if not its name
    mended_words: tuple = (
        "mended",
    )  # added to those, to follow the advice; one may be a function of the figure
    mended_with: tuple = ()  # pairs of a setting and its value, for the same
    ends_by: int = 0  # a signal
    needs_all_stacks: bool = False  # Those from the first spill on leave its cause unknown.

    def run(self, folder, more=(), **options):
        """Requires that it finishes."""
        folder.mkdir(exist_ok=True)
        words = [*(self.words or [self.name]), *more]
        mib, options = options.pop("mib", self.mib), {"status": -self.ends_by} | options
        if self.kind == "native":
            return run([PROGRAMS / "known_causes", *words], folder, mib=mib, **options)
        if self.kind == "pytorch":
            return pytorch_job(folder, *words, script=SOURCES["pytorch"], mib=mib, **options)
        (stand_ins.need_llama if self.kind == "llama" else stand_ins.need_frameworks)()
        command = [*LLAMA, *words] if self.kind == "llama" else ["python", SOURCES["jax"], *words]
        start = stand_ins.under_spillway if options.pop("preload", True) else stand_ins.alone
        return start(mib, command, folder, **options)

    def line(self):
        """The file and the line that are marked as its site, or None."""
        lines = SOURCES[self.kind].read_text().splitlines() if self.kind in SOURCES else []
        marked = [at for at, text in enumerate(lines, 1) if text.endswith(f"site: {self.name}")]
        return (str(SOURCES[self.kind]), marked[0]) if marked else None

    def followed(self, advice):
        """The arguments and settings that do as `advice` says."""
        found = re.search(self.advice, advice)
        assert found, advice
        figure = found[1].replace(",", "") if found.groups() else None
        settings = {name: value.format(figure) for name, value in self.mended_with}
        words = [str(each(figure)) if callable(each) else each for each in self.mended_words]
        return words, settings


# For each Python job that leaks or accumulates, the variable that its mended twin changes.
HOLDERS = {
    "kept_predictions": "predictions",
    "logged_features": "log",
    "kept_models": "results",
    "session_cache": "sessions",
    "summed_validation_loss": "total",
    "trainer_gathers_logits": "all_preds",  # It is the Trainer's own.
    "hooked_activations": "seen",
    "one_backward_for_many_batches": "total",
    "concatenated_embeddings": "bank",
    "kept_history": "history",
    "gathered_outputs": "outputs",
}

KEEP_ON_THE_HOST = r"Keep `.item\(\)` or `.detach\(\).cpu\(\)` instead"
LARGER_DEVICE = {"advice": r"a device of ([\d,]+)", "mended_with": [("mib", "{}")]}
EXPANDABLE = [("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")]

CASES = [
    Case("native", "forgotten_halo", 256, "leak", "Free what that line allocates"),
    Case("native", "frames_of_a_clip", 256, "accumulation", "Free what that line allocates"),
    Case("native", "many_layers", 256, "size", **LARGER_DEVICE),
    Case("native", "one_large_grid", 256, "size", r"smaller by 1[12]\d\.\d MiB"),
    Case(
        "native",
        "thinned_particles",
        256,
        "fragmentation",
        "POOL=mapped",
        mended_with=[("pool", "mapped")],
    ),
    Case("native", "beside_a_neighbour", 256, "neighbour", "Stop the other process"),
    Case("pytorch", "kept_predictions", 256, "leak", KEEP_ON_THE_HOST, needs_all_stacks=True),
    Case("pytorch", "logged_features", 300, "leak", KEEP_ON_THE_HOST),
    Case("pytorch", "kept_models", 256, "leak", "Release each model before"),
    Case("pytorch", "session_cache", 320, "leak", "keep only the latest", ends_by=signal.SIGTERM),
    Case("pytorch", "summed_validation_loss", 300, "accumulation", KEEP_ON_THE_HOST),
    Case("pytorch", "trainer_gathers_logits", 450, "accumulation", "eval_accumulation_steps=1"),
    Case("pytorch", "large_batch", 300, "size", r"by a factor of ([\d.]+)", mended_words=[float]),
    Case("pytorch", "large_model", 300, "size", "no batch size will fit. Freeze most"),
    Case("pytorch", "optimiser_temporaries", 320, "size", "`fused=True`"),
    Case("pytorch", "large_weights", 256, "size", "parameters alone .* lower precision"),
    Case(
        "pytorch",
        "pinned_segments",
        400,
        "fragmentation",
        "expandable_segments:True",
        mended_with=EXPANDABLE,
    ),
    Case(
        "pytorch",
        "one_pass_with_gradients_on",
        256,
        "size",
        r"by a factor of ([\d.]+)",
        mended_words=[float],
        needs_all_stacks=True,
    ),
    Case("jax", "kept_history", 256, "leak", "Keep a NumPy copy"),
    Case("jax", "gathered_outputs", 256, "accumulation", "Keep a NumPy copy"),
    Case("jax", "large_arrays", 256, "size", "Make the problem smaller"),
    Case("llama", "all_layers", 300, "size", "`-ngl`", ["-c", "256", "-ngl", "99"], ["-ngl", "2"]),
    Case(
        "llama",
        "long_context",
        800,
        "size",
        r"`-c`\) by a factor of ([\d.]+)",
        ["-c", "8192", "-ngl", "99"],
        ["-c", lambda factor: int(8192 / float(factor))],
    ),
    Case("pytorch", "hooked_activations", 300, "leak", KEEP_ON_THE_HOST),
    Case("pytorch", "one_backward_for_many_batches", 300, "accumulation", "backward"),
    Case("pytorch", "concatenated_embeddings", 300, "leak", KEEP_ON_THE_HOST),
    Case(
        "pytorch",
        "transformer_on_preloaded_data",
        500,
        "size",
        r"by a factor of ([\d.]+)",
        mended_words=[float],
    ),
    Case("jax", "deep_gradient", 256, "size", "Make the problem smaller"),
]
