"""What memory is for, in the terms of the framework that asked for it. Stacks tell."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..model.report import Device, Layer
from ..model.stacks import (
    Frame,
    Stack,
    is_recorded,
    is_unrecorded,
    once_for_each_stack,
    python_frames_of,
)

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER = ROLES = (
    "parameters",
    "gradients",
    "optimizer",
    "activations",
    "other",
)
BACKWARD = "backward"  # It makes both gradients and activations.

# Each pattern is for FILE:FUNCTION of a Python frame. The innermost frame that matches decides.
MODEL_CALL = re.compile(
    r"/torch/nn/modules/module\.py:.*_call_impl$|[:.]forward$"
    r"|/jax/_src/api\.py:.*(value_and_grad_f|_vjp)$|/flax/linen/module\.py:.*wrapped_module_method$"
)
PYTHON_ROLES = [
    (ACTIVATIONS, MODEL_CALL),
    (
        PARAMETERS,
        re.compile(
            r"/torch/nn/modules/\w+\.py:.*(_apply|__init__|load_state_dict)$"
            r"|/torch/(nn/parameter|nn/init|serialization)\.py:|/safetensors/\w+\.py:"
            r"|/transformers/core_model_loading\.py:|[:.](from_pretrained|load_checkpoint\w*)$"
        ),
    ),
    (OTHER, re.compile(r"[:.]\w*closure$")),  # An optimiser may run the training step itself.
    (OPTIMIZER, re.compile(r"/torch/optim/")),
]
WORKSPACE = re.compile(r"[Ww]orkspace|BlasHandle")  # PyTorch keeps cuBLAS's as a tensor for good.

# llama.cpp takes all its memory through one function of ggml's. Its callers tell the parts apart.
LLAMA_PARTS = [
    (
        "scratch",
        re.compile(r"ggml_gallocr|ggml_backend_sched|ggml_cuda_pool|graph_compute|output_reserve"),
    ),
    ("cache", re.compile(r"llama_(kv_cache|memory_)")),
    ("weights", re.compile(r"load_tensors|llama_model_load|llama_adapter_lora")),
]


def name_of(frame: Frame) -> str:
    return f"{frame.module}:{frame.symbol}"


def is_of_a_workspace(stack: Stack) -> bool:
    return any(frame.kind == "native" and WORKSPACE.search(frame.symbol) for frame in stack)


@once_for_each_stack
def role_of(stack: Stack) -> str:
    """One of `ROLES` but `GRADIENTS`, or `BACKWARD`."""
    if is_of_a_workspace(stack):
        return OTHER
    for frame in stack:
        if frame.kind == "python":
            for role, pattern in PYTHON_ROLES:
                if pattern.search(name_of(frame)):
                    return role
    return BACKWARD if any(frame.kind in ("backward", "no_python") for frame in stack) else OTHER


@once_for_each_stack
def model_call_of(stack: Stack) -> Stack:
    """The Python frames that lead to its outermost call of a model. Empty if it is in none."""
    python = python_frames_of(stack)
    inside = [at for at, frame in enumerate(python) if MODEL_CALL.search(name_of(frame))]
    return python[inside[-1] + 1 :] if inside else ()


@once_for_each_stack
def llama_part_of(stack: Stack) -> str:
    """`weights`, `cache` or `scratch`. Empty for a stack that isn't llama.cpp's."""
    symbols = [frame.symbol for frame in stack if frame.kind == "native"]
    return next(
        (part for name in symbols for part, pattern in LLAMA_PARTS if pattern.search(name)), ""
    )


class Split(NamedTuple):
    """PyTorch's peak, by role."""

    bytes: dict[str, int]
    is_estimated: bool  # Part of it has no stack, and is sorted by when it was made.
    state: int  # parameters, all gradients and the optimiser's state
    optimizer_temporaries: int
    fixed_other: int  # what else outlasts the steps, such as a data set or a cache of results


def held_throughout(lows: Sequence[int]) -> int:
    """What a stack held throughout the last half of the run, in the unit of `lows`."""
    closed = lows[:-1]
    return min(closed[len(closed) // 2 :], default=0)


def split_of(device: Device, needed: int, keeps_results: bool) -> Split:
    """`keeps_results` is whether the job leaks or piles up memory, which outlasts steps too."""
    layer = device.tensors or device.memory
    is_estimated = not layer.sites or any(map(is_unrecorded, layer.sites.stacks))
    held: Counter[str] = Counter()
    optimizer_at_most = fixed_other = 0
    for stack, site in layer.sites:
        if is_recorded(stack):
            role = role_of(stack)
            held[role] += site.near_peak if is_estimated else site.at_peak
            optimizer_at_most += site.peak * (role == OPTIMIZER)
    optimizer_state = 0
    for each in layer.history.stacks:
        if is_recorded(each.stack):
            lasting = min(held_throughout(each.lows), each.near_peak)
            optimizer_state += lasting * (role_of(each.stack) == OPTIMIZER)
            if each.requests > 4 * each.blocks:  # It has seen many steps, so its latest lows tell.
                lasting = min(*each.lows[-4:-1], each.near_peak, each.kept)
            fixed_other += lasting * (role_of(each.stack) in (OTHER, ACTIVATIONS))

    gradients = device.tensor_cache.gradients if device.tensor_cache else 0
    estimates = _without_stacks(layer, gradients, keeps_results)
    held += estimates
    fixed_other += estimates[OTHER] + max(needed - layer.peak, 0)
    optimizer_state += estimates[OPTIMIZER]
    if gradients and device.tensor_cache:
        held[GRADIENTS] = min(held[BACKWARD], device.tensor_cache.gradients_at_peak)
    else:  # No pass was seen to end, so each parameter is taken to have a gradient.
        held[GRADIENTS] = gradients = min(held[BACKWARD], held[PARAMETERS])
    held[ACTIVATIONS] += held[BACKWARD] - held[GRADIENTS]
    held[OTHER] = max(needed - sum(held[role] for role in ROLES[:-1]), 0)
    return Split(
        bytes={role: held[role] for role in ROLES},
        is_estimated=is_estimated,
        state=min(held[PARAMETERS] + gradients + optimizer_state, needed),
        optimizer_temporaries=max(optimizer_at_most + estimates[OPTIMIZER] - optimizer_state, 0),
        fixed_other=fixed_other,
    )


def _without_stacks(layer: Layer, gradients: int, keeps_results: bool) -> Counter[str]:
    """A tensor that lasts is a parameter if it was made before the first backward pass, and the
    optimiser's state if it was made after. One that doesn't last is an activation."""
    has_model = gradients or (
        not keeps_results and any(model_call_of(stack) for stack in layer.sites.stacks)
    )
    held: Counter[str] = Counter()
    for each in layer.history.stacks:
        if not is_unrecorded(each.stack):
            continue
        lasting = min(held_throughout(each.lows), each.near_peak)
        if role_of(each.stack) == BACKWARD:
            held[BACKWARD] += each.near_peak
        elif not has_model:
            held[OTHER] += lasting
        elif each.stack[0].symbol:
            state = min(lasting, 2 * gradients)  # Adam keeps two values for each gradient.
            held.update({OPTIMIZER: state, OTHER: lasting - state})
            held[ACTIVATIONS] += each.near_peak - lasting
        else:
            held.update({PARAMETERS: lasting, ACTIVATIONS: each.near_peak - lasting})
    return held
