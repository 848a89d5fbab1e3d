"""The one step that a verdict recommends. Each has a test that follows it."""

from __future__ import annotations

import math
import re
from collections import Counter

from ..analysis.growth import LEAK
from ..analysis.piles import is_gathered_by_a_trainer
from ..analysis.roles import (
    ACTIVATIONS,
    BACKWARD,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    Split,
    llama_part_of,
    role_of,
)
from ..analysis.verdict import (
    ACCUMULATION,
    FRAGMENTATION,
    NEIGHBOUR,
    SIZE,
    STACKS,
    THE_END,
    UNKNOWN,
    Verdict,
)
from ..model.report import Report, Shortage
from ..text import exact_size, size

STACKS_HINT = "Run it with `spillway run --stacks 32` to see the call sites."

# An allocator loses some room to rounding and gaps, so advice leaves this share spare.
MARGIN = 0.1
GRANULE = 2 << 20


def step_for(verdict: Verdict, report: Report) -> str:
    """Empty if there is nothing to do."""
    if verdict.is_of_leftovers:
        return _to_release_leftovers(verdict)
    if verdict.cause in (LEAK, ACCUMULATION):
        return to_keep_less(verdict, report)
    if verdict.cause == SIZE:
        return f"{_to_release_leftovers(verdict)} {_to_need_less(verdict)}".lstrip()
    if verdict.cause == FRAGMENTATION:
        return _to_close_gaps(verdict, report)
    if verdict.cause == NEIGHBOUR:
        return _to_get_room_from_a_neighbour(verdict, report)
    if verdict.cause != UNKNOWN:
        return ""
    if verdict.missing == STACKS:
        return "Run it with `spillway run --stacks 32`, which records call stacks from the start."
    if verdict.missing == THE_END:
        stacks = "" if verdict.stacks else ", with `spillway run --stacks 32`"
        return (
            f"Let it run twice as long{stacks}. A leak will keep growing, whereas loading data "
            "will level off."
        )
    return "Run nvidia-smi to see what else is using the device."


def _to_get_room_from_a_neighbour(verdict: Verdict, report: Report) -> str:
    where = "" if verdict.neighbours else "nvidia-smi lists the processes on the device. "
    if report.shares:
        return (
            f"{where}Stop the other process, or let the two take turns. Another process gives up "
            "all of its device memory only while it is idle, and only if it runs with `--share on` "
            "too."
        )
    return (
        f"{where}Stop the other process, or start both with `spillway run --share on`, so that "
        "whichever is idle moves its memory to the host."
    )


def _to_release_leftovers(verdict: Verdict) -> str:
    tracebacks = [each.path for each in verdict.holders if each.kind == "traceback"]
    steps = []
    # `%reset -f out` wouldn't do, as IPython keeps a hidden copy of each output's variable.
    outputs = (re.match(r"Out\[(\d+)\]", each.path) for each in verdict.holders)
    if commands := [*dict.fromkeys(f"`%xdel _{each[1]}`" for each in outputs if each)]:
        steps.append(
            f"Delete the old {'output' + 's' * (len(commands) > 1)} with {', '.join(commands)}."
        )
    if any(path.endswith("the last traceback") for path in tracebacks):
        steps.append(
            "Replace the last traceback by running a cell that fails, such as `1/0`, and then run "
            "`gc.collect()`."
        )
    if any(path.endswith("being handled") for path in tracebacks):
        steps.append("Try again after the `except` block, and not inside it.")
    return " ".join(steps)


def to_keep_less(verdict: Verdict, report: Report) -> str:
    if not verdict.stacks:
        return STACKS_HINT
    if any(is_gathered_by_a_trainer(stack) for stack, _ in verdict.stacks[:1]):
        return (
            "Set `eval_accumulation_steps=1` in the TrainingArguments, so that the Trainer moves "
            "each batch's predictions to the host."
        )
    if not any(frame.kind != "native" for frame in verdict.stacks[0][0]) or not report.frameworks:
        return "Free what that line allocates, or reuse it."

    def find(what: str) -> str:
        """The verdict has already named the holders, if there are any."""
        return "" if verdict.holders else f"Find what keeps {what}. "

    if "PyTorch" not in report.frameworks:
        return find("those arrays, such as a list") + "Keep a NumPy copy of each array instead."
    if role_of(verdict.stacks[0][0]) == PARAMETERS:
        return find("the earlier models") + "Release each model before you create the next."
    sites = verdict.layer.sites.stacks if verdict.layer else []
    is_of_a_model = role_of(verdict.stacks[0][0]) == ACTIVATIONS
    if verdict.cause == ACCUMULATION and is_of_a_model and BACKWARD in map(role_of, sites):
        return find("each iteration's result, such as a list or a running sum") + (
            "Keep `.item()` or `.detach().cpu()` instead. If the result is a loss to train on, "
            "call `backward()` on it inside the loop."
        )
    what = "those tensors or results made from them, such as a list, a cache or a running sum"
    return find(what) + "Keep `.item()` or `.detach().cpu()` instead, or keep only the latest."


def _larger_device(verdict: Verdict) -> str:
    outside = verdict.shortage.outside if verdict.shortage else 0
    enough = int(max(verdict.wanted, verdict.room) * (1 + MARGIN)) + outside
    return f"a device of {'at least ' * bool(verdict.refused)}{exact_size(enough)}"


def _to_need_less(verdict: Verdict) -> str:
    shortage = verdict.shortage or Shortage()
    unused = (verdict.device.bytes["total"] if verdict.device else 0) - shortage.outside
    if verdict.wanted <= unused and shortage.limit < unused - shortage.headroom:
        return f"Raise SPILLWAY_DEVICE_LIMIT, as the device has room for {size(unused)}."
    if verdict.wanted <= unused and shortage.headroom:
        return f"Lower SPILLWAY_HEADROOM, as the device has room for {size(unused)}."
    step = verdict.split and _for_pytorch(verdict, verdict.split)
    step = step or _for_llama(verdict)
    if not step:
        excess = max(verdict.wanted - verdict.room, 0) + int(verdict.room * MARGIN)
        step = f"Make the problem smaller by {'at least ' * bool(verdict.refused)}{size(excess)}"
    return f"{step}, or use {_larger_device(verdict)}."


def _for_pytorch(verdict: Verdict, split: Split) -> str:
    usable, parameters = verdict.room * (1 - MARGIN / 2), split.bytes[PARAMETERS]
    if parameters >= usable:
        return (
            f"The parameters alone take {exact_size(parameters)}, so no batch size will fit. Load "
            "the model in a lower precision"
        )
    if split.state >= usable:
        return (
            f"Parameters, gradients and optimiser state alone take {exact_size(split.state)}, so "
            "no batch size will fit. Freeze most of the parameters, as LoRA does"
        )
    if (update := min(split.state + split.optimizer_temporaries, verdict.wanted)) >= usable:
        return (
            f"The optimiser's step takes {exact_size(update)} with its temporary tensors, so no "
            "batch size will fit. Give the optimiser `fused=True`"
        )
    # With a smaller batch the peak may come later in the step, when all gradients are there.
    scaling = verdict.wanted - split.state - split.fixed_other
    scaling += split.state - sum(split.bytes[each] for each in (PARAMETERS, GRADIENTS, OPTIMIZER))
    spare = usable - split.state - split.fixed_other
    if not split.bytes[ACTIVATIONS] or scaling <= 0 or spare <= 0:
        return ""
    return f"Shrink the batch {_by_a_factor(scaling, spare)}"


def _by_a_factor(part: float, room_for_it: float) -> str:
    factor = max(math.ceil(10 * part * (1 + MARGIN) / room_for_it) / 10, 1.1)
    return f"by a factor of {factor:,.1f} or more"


def llama_parts(verdict: Verdict) -> Counter[str]:
    parts: Counter[str] = Counter()
    for stack, held in verdict.stacks:
        parts[llama_part_of(stack)] += held
    del parts[""]
    return parts


def _for_llama(verdict: Verdict) -> str:
    if not (parts := llama_parts(verdict)):
        return ""
    excess = verdict.wanted - verdict.room * (1 - MARGIN / 2)
    if (cache := parts["cache"]) > excess and 2 * cache > verdict.wanted:
        return f"Shorten llama.cpp's context (`-c`) {_by_a_factor(cache, cache - excess)}"
    return "Put fewer of llama.cpp's layers on the device (`-ngl`)"


def _to_close_gaps(verdict: Verdict, report: Report) -> str:
    shortage = verdict.shortage or Shortage()
    if shortage.beside_tensors > shortage.stranded + shortage.padding:
        return "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets PyTorch reuse such gaps."
    if shortage.padding > shortage.stranded:
        if 2 * shortage.padding_in_modes > shortage.padding:
            return (
                "Blocks share pages only in auto mode. Check whether SPILLWAY_MODE or "
                "SPILLWAY_RULES sets another mode."
            )
        if report.pool in ("exclusive", "off"):
            return "Set SPILLWAY_POOL=adaptive, which lets several blocks share a page."
    by_lifetime = (
        "Keep long-lived blocks apart from the others, by allocating them in a persistent mode "
        "scope or with a persistent rule in SPILLWAY_RULES."
    )
    if report.pool == "mapped":
        return by_lifetime
    if report.has_initial_pool:
        return (
            "Set a smaller SPILLWAY_INITIAL_POOL_SIZE, so that more pages can be returned to the "
            "driver."
        )
    step = (
        "SPILLWAY_POOL=mapped returns the gaps to the driver, and SPILLWAY_POOL=exclusive gives "
        "each block its own page, which can be returned separately"
    )
    rounding = shortage.slices * GRANULE // 2  # The driver adds half a granule to each, on average.
    if verdict.wanted + rounding > verdict.room:
        return (
            f"{step}, but with either, rounding up to whole pages may waste about "
            f"{size(rounding)}. {by_lifetime}"
        )
    return f"{step}."
