"""Gathers the tensors that a search has found into groups, each under the variable to change."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypedDict

from . import peek
from .frameworks import Frameworks, Role
from .paths import path_along
from .roots import VARIABLE, Namespace
from .search import Search

MOST_HOLDERS = 100
LONGEST_CHAIN = 16  # of objects, from a variable to a group

# A dictionary with more entries than this is a collection of similar things, and not a record.
MOST_FIELDS = 8

# One entry of a collection is named apart only if it has this share of the collection's bytes.
DOMINANT_SHARE = 3 / 4

SEQUENCES = list, tuple, deque, set, frozenset


class Holder(TypedDict):
    path: str
    bytes: int
    tensors: int
    kind: str
    where: str


class Total(NamedTuple):
    bytes: int = 0
    tensors: int = 0
    in_graphs: int = 0  # the part of the bytes that autograd graphs keep


def _sum(totals: list[Total]) -> Total:
    return Total(*map(sum, zip(*totals)))


def holders_in(search: Search, frameworks: Frameworks) -> list[Holder]:
    groups = list(_Tree(search, frameworks).groups())
    largest = heapq.nlargest(MOST_HOLDERS, groups, key=lambda group: group[1].bytes)
    by_name: defaultdict[tuple[str, str, str], list[Total]] = defaultdict(list)
    for chain, total in largest:
        namespace, role = chain[0], frameworks.role_of(chain[-1])
        path = path_along(chain, frameworks)
        if 2 * total.in_graphs > total.bytes:
            path += " (through its autograd graph)"
        is_a_model = namespace.kind == VARIABLE and role in (Role.MODEL, Role.OPTIMIZER)
        by_name[path, "model" if is_a_model else namespace.kind, namespace.where].append(total)
    if len(groups) > len(largest):
        listed = set(map(id, largest))
        rest = [group[1] for group in groups if id(group) not in listed]
        by_name[f"({len(rest):,} smaller groups)", "rest", ""] = rest
    holders: list[Holder] = []
    for (path, kind, where), totals in by_name.items():
        held, count, _ = _sum(totals)
        holders.append(
            Holder(
                path=_encodable(path), bytes=held, tensors=count, kind=kind, where=_encodable(where)
            )
        )
    return sorted(holders, key=lambda holder: (-holder["bytes"], holder["path"]))


def _encodable(text: str) -> str:
    """A file name or a key may contain a lone surrogate, which UTF-8 can't express."""
    return text.encode(errors="backslashreplace").decode()


class _Tree:
    """The part of the search's tree that leads to tensors. Its tables are keyed by objects' ids."""

    def __init__(self, search: Search, frameworks: Frameworks) -> None:
        self._role_of, self._model_state = frameworks.role_of, search.model_state
        self._children: defaultdict[int, list[Any]] = defaultdict(list)
        self._namespaces: list[Namespace] = []
        # These are the fields of `Total`. There may be a million, so they are summed in place.
        sums = self._sums = {id(tensor): [sum(sizes), 1, 0] for tensor, sizes in search.found}
        # The search reaches a parent before its children, so this loop meets the children first.
        for node in reversed(search.reached):
            if (own := sums.get(id(node))) is None:
                continue
            if self._role_of(node) is Role.GRAPH_NODE:
                own[2] = own[0]
            parent = search.parents[id(node)]
            self._children[id(parent)].append(node)
            if (its := sums.get(id(parent))) is None:
                sums[id(parent)] = own.copy()
                if type(parent) is Namespace:
                    self._namespaces.append(parent)
            else:
                its[:] = its[0] + own[0], its[1] + own[1], its[2] + own[2]

    def _total_of(self, node: Any) -> Total:
        return Total(*self._sums[id(node)])

    def groups(self) -> Iterator[tuple[list[Any], Total]]:
        """Each group has the chain of objects that leads to it, which starts at a `Namespace`."""
        waiting = [[each, child] for each in self._namespaces for child in self._children[id(each)]]
        while waiting:
            chain = waiting.pop()
            apart = self._named_apart(chain) if len(chain) < LONGEST_CHAIN else []
            waiting += ([*chain, child] for child in apart)
            whole, parts = self._total_of(chain[-1]), list(map(self._total_of, apart))
            rest = Total(*(each - part for each, part in zip(whole, _sum(parts))))
            if rest.bytes:
                yield chain, rest

    def _named_apart(self, chain: list[Any]) -> list[Any]:
        """The children of the chain's last object that deserve longer paths of their own."""
        *_, owner, node = chain
        if peek.is_a(node, (TracebackType, FrameType)) or self._role_of(node) not in (
            Role.OTHER,
            Role.CLASS,
            Role.MODEL,
        ):
            return []
        children = self._children.get(id(node), [])
        is_sequence = peek.is_a(node, SEQUENCES)
        is_record = not is_sequence and (
            not peek.is_a(node, dict)
            or peek.attributes_of(owner) is node
            or peek.is_a(owner, type)
            or (len(children) <= MOST_FIELDS and type(next(iter(dict.keys(node)), None)) is str)
        )
        dominant = DOMINANT_SHARE * self._sums[id(node)][0]

        def is_apart(child: Any) -> bool:
            is_dominant = self._sums[id(child)][0] >= dominant
            if self._role_of(child) not in (Role.TENSOR, Role.ARRAY):
                return is_record or is_dominant
            if self._role_of(node) is Role.MODEL:
                return id(child) not in self._model_state
            return is_record and is_dominant

        return list(filter(is_apart, children))
