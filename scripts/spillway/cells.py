"""Tells the library the name and the text of each notebook cell, so that reports can show them."""

from __future__ import annotations

import ast
import linecache
import os
from typing import Any

from .program import call


class _CellNamer(ast.NodeTransformer):
    """It changes no code. IPython calls its transformers after it has given a cell a file name and
    before the cell runs, and offers no event at that moment."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._names: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        self.name_new_cells()
        return node

    def name_new_cells(self) -> None:
        """A cell that is run again keeps its file name, and gets a new number."""
        for file in list(linecache.cache):
            name = " ".join(self._shell.compile.format_code_name(file) or ())
            if name and self._names.get(file) != name:
                self._names[file] = name
                source = "".join(linecache.getlines(file)).encode(errors="replace")
                call("spillway_internal_name_cell", None, os.fsencode(file), name.encode(), source)


def name_cells(shell: Any) -> None:
    """`shell` is IPython's, or None outside IPython. A second call changes nothing."""
    if shell is not None and _CellNamer not in map(type, shell.ast_transformers):
        shell.ast_transformers.append(namer := _CellNamer(shell))
        namer.name_new_cells()
