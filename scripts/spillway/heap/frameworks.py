"""What the search has to know about PyTorch's and JAX's objects. It imports neither."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

from . import peek
from .peek import imported

# The function of PyTorch's from which every backward pass starts.
BACKWARD = "_engine_run_backward"


class Role(enum.Enum):
    PLAIN = enum.auto()  # It can't refer to other objects, as a number or a string can't.
    OTHER = enum.auto()
    CLASS = enum.auto()
    TENSOR = enum.auto()  # a `torch.Tensor`
    ARRAY = enum.auto()  # a `jax.Array`
    MODEL = enum.auto()  # a `torch.nn.Module`
    OPTIMIZER = enum.auto()
    GRAPH_NODE = enum.auto()  # a node of an autograd graph


class Frameworks:
    def __init__(self, paused_thread: int | None) -> None:
        """`paused_thread` is the id of a thread that is waiting between two Python bytecodes."""
        self._paused_thread = paused_thread
        self._was_in_backward = any(
            frame.f_code.co_name == BACKWARD and (frame is not innermost or thread != paused_thread)
            for thread, innermost in peek.innermost_frames().items()
            for frame in peek.stack_from(innermost)
        )
        self._tensor = imported("torch._C", "TensorBase") or imported("torch._C", "_TensorBase")
        self._storage = imported("torch._C", "StorageBase")
        self._custom_node = imported("torch._C", "_FunctionBase")
        self._built_in_nodes = peek.attributes_of(imported("torch._C", "_functions"))
        self._array = imported("jax._src.array", "ArrayImpl")
        self._bases = [
            (type, Role.CLASS),
            (self._tensor, Role.TENSOR),
            (self._array, Role.ARRAY),
            (imported("torch.nn", "Module"), Role.MODEL),
            (imported("torch.optim", "Optimizer"), Role.OPTIMIZER),
            (self._custom_node, Role.GRAPH_NODE),
        ]
        self._roles: dict[int, Role] = {}
        self._saved_fields: dict[int, list[Any]] = {}
        self.are_loaded = self._tensor is not None or self._array is not None

    def without_overrides(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a tensor subclass's `__torch_function__` from running in this thread."""
        disable = imported("torch._C", "DisableTorchFunction")
        return disable() if disable else contextlib.nullcontext()

    def role_of(self, value: Any) -> Role:
        role = self._roles.get(id(type(value)))
        if role is None:
            role = self._roles[id(type(value))] = self._role_of_class(type(value))
        return role

    def _role_of_class(self, cls: type) -> Role:
        if self._built_in_nodes.get(peek.name_of_class(cls)) is cls:
            return Role.GRAPH_NODE
        for base, role in self._bases:
            if base is not None and type.__subclasscheck__(base, cls):
                return role
        return Role.OTHER if peek.can_hold_references(cls) else Role.PLAIN

    def storages_of(self, value: Any, role: Role) -> list[tuple[int, int]]:
        """The address and the bytes of each block of device memory that a tensor or array uses."""
        try:
            return self._of_tensor(value) if role is Role.TENSOR else self._of_array(value)
        except (RuntimeError, ValueError):  # It has no storage of its own, or has been deleted.
            return []

    def _of_tensor(self, tensor: Any) -> list[tuple[int, int]]:
        storage, base = self._tensor.untyped_storage(tensor), self._storage
        if base.device.__get__(storage).type != "cuda" or not base.nbytes(storage):
            return []
        return [(base.data_ptr(storage), base.nbytes(storage))]

    def _of_array(self, array: Any) -> list[tuple[int, int]]:
        return [
            (shard.unsafe_buffer_pointer(), shard.on_device_size_in_bytes())
            for shard in array._arrays or []
            if shard.platform() != "cpu"
        ]

    def state_of(self, model: Any, seen_models: set[int]) -> Iterator[Any]:
        """The parameters and buffers of a model, and of its layers that aren't in `seen_models`."""
        waiting = [model]
        while waiting:
            if id(layer := waiting.pop()) in seen_models:
                continue
            seen_models.add(id(layer))
            for name in "_parameters", "_buffers":
                yield from _table_in(layer, name).values()
            waiting += layers_of(layer).values()

    def held_in_cpp_by(self, value: Any, role: Role) -> list[Any]:
        """What a tensor or a graph node keeps alive without the garbage collector knowing."""
        found: list[Any] = []
        if self._is_a_backward_pass_running():
            return found
        with contextlib.suppress(RuntimeError):  # A view may refuse to give its node.
            if role is Role.GRAPH_NODE:
                found += self._of_node(value)
            else:
                found.append(node := self._tensor.grad_fn.__get__(value))
                # For any other tensor, reading the gradient prints a warning.
                if node is None or self._tensor.retains_grad.__get__(value):
                    found.append(self._tensor.grad.__get__(value))
        return found

    def _of_node(self, node: Any) -> Iterator[Any]:
        """The `_saved_` fields would run the program's hooks, and recompute a checkpoint's tensors.
        The `_raw_saved_` fields do neither."""
        cls: Any = self._custom_node if peek.is_a(node, self._custom_node) else type(node)
        yield from (earlier for earlier, _ in cls.next_functions.__get__(node))
        if "variable" in vars(cls):
            yield node.variable
        if id(cls) not in self._saved_fields:
            fields = [each for name, each in vars(cls).items() if name.startswith("_raw_saved_")]
            self._saved_fields[id(cls)] = fields
        for field in self._saved_fields[id(cls)]:
            saved = field.__get__(node)
            for each in saved if type(saved) is tuple else [saved]:
                # Older releases of PyTorch have neither attribute.
                yield from (getattr(each, name, None) for name in ("data", "unpack_hook"))

    def _is_a_backward_pass_running(self) -> bool:
        """It changes graphs and gradients without the GIL, so it isn't safe to read those."""
        return self._was_in_backward or any(
            frame is not None and frame.f_code.co_name == BACKWARD and thread != self._paused_thread
            for thread, frame in peek.innermost_frames().items()
        )


def _table_in(model: Any, name: str) -> dict[Any, Any]:
    table = peek.attributes_of(model).get(name)
    return dict(dict.items(table)) if table is not None and peek.is_a(table, dict) else {}


def layers_of(model: Any) -> dict[Any, Any]:
    """The submodules of a `torch.nn.Module`, by name."""
    return _table_in(model, "_modules")
