"""A breadth-first search of the heap, which gives each tensor its shortest path from a variable."""

from __future__ import annotations

import gc
import itertools
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Optional

from .frameworks import Frameworks, Role
from .roots import Namespace, Roots

# A large container is read in batches, so that it delays neither its siblings nor the deadline.
BATCH = 256

# An object whose references have yet to be followed, and the rest of those if some have been.
Queue = deque[tuple[Any, Optional[Iterator[Any]]]]


class Search:
    """A tensor belongs to the first path that reaches it, so the search runs in phases.

    The user's own variables come first. Optimisers and autograd graphs are entered only after
    those, because they offer short cuts to parameters that are better known as a model's. Old
    outputs and tracebacks come next, so that they are blamed only for what no variable keeps. The
    variables of libraries come last.
    """

    def __init__(
        self, roots: Roots, frameworks: Frameworks, only_addresses: Collection[int] | None
    ) -> None:
        self.parents: dict[int, Any] = dict.fromkeys(roots.barriers)  # by each object's id
        self.reached: list[Any] = []  # the objects themselves, in the order of their discovery
        self.found: list[tuple[Any, list[int]]] = []  # each tensor, and its storages' sizes
        self.model_state: set[int] = set()  # the ids of models' parameters and buffers
        self._frameworks, self._only_addresses = frameworks, only_addresses
        self._roots = roots  # An id mustn't be reused while it is a key of `parents`.
        self._addresses: set[int] = set()
        self._seen_models: set[int] = set()
        self._bytes_found = 0
        self._short_cuts: Queue = deque()
        self._libraries = _queue_of(roots.libraries_locals), _queue_of(roots.libraries)
        self._phases = [
            _queue_of(roots.users),
            _queue_of(roots.users_arguments),
            self._short_cuts,
            _queue_of(roots.leftovers),
            self._short_cuts,
            *self._libraries,
        ]

    def run(self, deadline: float, enough_bytes: float) -> bool:
        """Returns whether it has finished. A phase may take half of the time that is left, and then
        waits for the later phases, so that one huge data set can't hide every other holder."""
        while any(self._phases):
            for queue in self._phases:
                if (now := time.monotonic()) >= deadline:
                    return False
                end = now + max((deadline - now) / 2, 0.001)
                is_of_libraries = any(queue is each for each in self._libraries)
                while queue and time.monotonic() < end:
                    if is_of_libraries and self._bytes_found >= enough_bytes:
                        queue.clear()
                    else:
                        self._follow_next(queue)
        return True

    def _follow_next(self, queue: Queue) -> None:
        parent, children = queue.popleft()
        if type(parent) is Namespace:
            self._reach(list(parent.variables.values()), parent, queue)
            return
        if children is None:
            referents = gc.get_referents(parent)
            if len(referents) <= BATCH:
                # The filter quickly drops numbers, strings and containers that hold only those.
                self._reach(filter(gc.is_tracked, referents), parent, queue)
                return
            children = iter(referents)
        batch = list(itertools.islice(children, BATCH))
        if len(batch) == BATCH:
            queue.append((parent, children))
            batch = list(filter(gc.is_tracked, batch))
        self._reach(batch, parent, queue)

    def _reach(self, values: Iterable[Any], parent: Any, queue: Queue) -> None:
        parents, role_of = self.parents, self._frameworks.role_of
        for value in values:
            if id(value) in parents:
                continue
            role = role_of(value)
            if role is Role.PLAIN:
                continue
            # A class is entered only by its name, and not from each of its instances.
            if role is Role.CLASS and type(parent) is not Namespace:
                continue
            parents[id(value)] = parent
            self.reached.append(value)
            if role is Role.OTHER or role is Role.CLASS:
                queue.append((value, None))
            else:
                self._reach_special(value, role, queue)

    def _reach_special(self, value: Any, role: Role, queue: Queue) -> None:
        if role is Role.OPTIMIZER:
            self._short_cuts.append((value, None))
            return
        if role is Role.GRAPH_NODE:
            self._short_cuts.append((value, _held_by(value, role, self._frameworks)))
            return
        if role is Role.MODEL:
            state = list(self._frameworks.state_of(value, self._seen_models))
            self.model_state.update(map(id, state))
            self._reach(state, value, queue)
        else:
            self._count(value, role)
        queue.append(
            (value, _held_by(value, role, self._frameworks) if role is Role.TENSOR else None)
        )

    def _count(self, tensor: Any, role: Role) -> None:
        """Views share one storage, which counts once."""
        sizes = []
        for address, size in self._frameworks.storages_of(tensor, role):
            is_wanted = self._only_addresses is None or address in self._only_addresses
            if is_wanted and address not in self._addresses:
                self._addresses.add(address)
                sizes.append(size)
        if sizes:
            self.found.append((tensor, sizes))
            self._bytes_found += sum(sizes)


def _held_by(value: Any, role: Role, frameworks: Frameworks) -> Iterator[Any]:
    """A generator, so that nothing is read until the search gets to this object. As a method it
    would form a cycle with an unfinished search, which would keep the program's objects alive."""
    yield from frameworks.held_in_cpp_by(value, role)
    yield from gc.get_referents(value)


def _queue_of(namespaces: list[Namespace]) -> Queue:
    return deque((each, None) for each in namespaces)
