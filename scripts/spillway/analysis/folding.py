"""Which frames are the user's own, and which belong to a library or only pass a request on."""

from __future__ import annotations

import functools
import itertools
import os
import re

from ..model.stacks import Frame, Stack, python_frames_of
from . import roles
from .symbols import Place

RUNTIME_MODULE = re.compile(r"lib(spillway|cudart|cuda)([-.].*)?")
# A static runtime lies in the program's own file. Its header adds templates of the same names.
RUNTIME_FUNCTION = re.compile(
    r"libcudart_static_\w+|__cudart\d+|(\w+ )?cudart::.*|(\w+ )?cuda(HostAlloc|HostRegister|"
    r"Malloc(Host|Pitch|3D|(3D|Mipmapped)?Array|Managed|(FromPool)?Async(_ptsz)?)?)([<(].*)?"
)
C_LIBRARY = re.compile(r"lib(c|pthread)[-.].*")

INSTALLED = r"[\\/](site|dist)-packages[\\/]|/lib(64)?/python3[.\d]*t?/"
# `torch.compile` names the files that it generates by a hash, wherever its cache lies.
GENERATED = re.compile(r"/torchinductor[^/]*/|/[a-z2-7]{2}/c[a-z2-7]{51}\.py$|^<eval_with_key>")
PIPS_SCRIPT = r"/bin/[^./]+$"
LIBRARY_SOURCE = re.compile(rf"{INSTALLED}|{GENERATED.pattern}|^<frozen |{PIPS_SCRIPT}")
FRAMEWORK_SOURCE = re.compile(r"-packages/(torch|jax|jaxlib|tensorflow|cupy|numba)/")
LIBRARY_MODULE = re.compile(
    rf"{INSTALLED}|/python[.\d]*t?$|/lib(python3|ffi|c10|torch|rmm|ggml|nccl|cublas|cudnn|cufft|curand|"
    r"cusolver|cusparse)[^/]*$|/lib(c|pthread|stdc\+\+|c\+\+|gomp|omp)[-.][^/]*$"
)
PREBUILT_MODULE = re.compile(
    r"^/(usr/)?lib|^/usr/local/cuda|/(\w*conda\w*|mini\w+|envs)/|/libllama"
)
LIBRARY_HEADER = re.compile(r"^/usr/include/|/include/(c\+\+|cccl|thrust|cub|rmm)/")
LIBRARY_NAMESPACES = {"std", "__gnu_cxx", "thrust", "cub", "rmm", "Kokkos", "boost", "nvtx3"}

# A function with only these words in its name says nothing of what the memory is for.
WRAPPER_WORDS = re.compile(
    r"(?:[mx]?alloc(?:ate|ator)?|array|async|buf(?:fer)?|check(?:ed)?|create|cu(?:da)?|dev(?:ice)?|do|"
    r"gpu|host|impl|make|managed|mem(?:ory)?|new|operator|pinned|pointer|ptr|raw|reserve|resize|"
    r"safe|shared|storage|try|unique|vec(?:tor)?|[ _])+",
    re.IGNORECASE,
)


@functools.cache
def _is_a_librarys(frame: Frame) -> bool:
    pattern = LIBRARY_SOURCE if frame.kind == "python" else LIBRARY_MODULE
    return bool(pattern.search(frame.module))


def frames_to_name(stack: Stack) -> Stack:
    """Naming a framework's frames is slow, so those that won't be shown are dropped first.

    A program that is itself installed has no frames of its own, and keeps its Python ones.
    """
    kept: list[Frame] = []
    has_reached_the_start = False
    for frame in stack:
        has_reached_the_start |= frame.symbol.startswith("__libc_start_")
        if frame.kind == "native" and RUNTIME_MODULE.fullmatch(os.path.basename(frame.module)):
            kept.clear()
        elif not (_is_a_librarys(frame) or (has_reached_the_start and frame.kind == "native")):
            kept.append(frame)
    own = tuple(kept)
    if any(frame.kind != "range" for frame in own):
        return own
    if any(frame.kind == "python" for frame in stack):
        python = (frame for frame in stack if frame.kind != "native")
        return tuple(frame for frame in python if not GENERATED.search(frame.module)) or stack
    return stack


def may_be_the_users(module: str) -> bool:
    """Whether its user could build it again, with line numbers."""
    return not (LIBRARY_MODULE.search(module) or PREBUILT_MODULE.search(module))


def library_frames_beneath(stack: Stack) -> Stack:
    """The frames inside the user's innermost line, if that calls a library such as a trainer.

    The layers of a model and a framework's own operators say nothing more than that line does.
    """
    python = roles.model_call_of(stack) or python_frames_of(stack)
    inside = list(itertools.takewhile(_is_a_librarys, python))
    if len(inside) == len(python) or any(
        not _is_a_librarys(frame)
        for frame in stack[: stack.index(python[0])]
        if frame.kind == "python"
    ):
        return ()
    return tuple(
        frame
        for frame in inside
        if "-packages/" in frame.module and not FRAMEWORK_SOURCE.search(frame.module)
    )


def without_the_runtime(places: list[Place]) -> list[Place]:
    """Nor the C library's frames that start the program and its threads."""
    visible: list[Place] = []
    for place in places:
        if place.function.startswith("__libc_start_") or place.function == "_start":
            break
        visible.append(place)
        module = os.path.basename(place.module)
        if RUNTIME_MODULE.fullmatch(module) or RUNTIME_FUNCTION.fullmatch(place.function):
            visible.clear()  # So is all that it calls, named or not.
    while len(visible) > 1 and C_LIBRARY.fullmatch(os.path.basename(visible[-1].module)):
        visible.pop()
    return visible


def own_places(places: list[Place]) -> list[Place]:
    """Something is always left of a stack that had any."""
    own = [place for place in places if not _is_in_a_library(place)] or places
    while len(own) > 1 and _is_a_wrapper(own[0]):
        own = own[1:]
    return own


@functools.cache
def _scopes_of(function: str) -> tuple[str, ...]:
    """Its namespaces, class and name, without templates' arguments, parameters or return type."""
    shortened = 1
    while shortened:
        function, shortened = re.subn(r"<[^<>]*>|\[abi:\w+\]", "", function[:2000])
    name = function.partition("(")[0].replace("operator ", "operator_").strip()
    return tuple(name.rpartition(" ")[2].split("::"))


def _is_in_a_library(place: Place) -> bool:
    return bool(place.module) and (
        _scopes_of(place.function)[0] in LIBRARY_NAMESPACES
        or bool(LIBRARY_HEADER.search(place.file))
    )


@functools.cache
def _is_a_wrapper(place: Place) -> bool:
    """In Python a line is told by its text, so only native functions count."""
    *scopes, name = _scopes_of(place.function)
    is_constructor = scopes[-1:] == [name]
    return bool(place.module) and (is_constructor or bool(WRAPPER_WORDS.fullmatch(name[:40])))
