"""The variables from which the search starts, sorted by how well the user knows them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from . import peek

# The values of a holder's `kind` that follow from where its path starts.
VARIABLE, OUTPUT, TRACEBACK, LIBRARY = "variable", "output", "traceback", "library"

# The folders of the standard library and of Spillway's package.
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(each) + os.sep for each in (os.__file__, os.path.dirname(__file__))
)


class Namespace(NamedTuple):
    """Some variables. A path from one of them is written between `prefix` and `suffix`."""

    variables: Mapping[Any, Any]
    kind: str
    where: str = ""
    prefix: str = ""
    suffix: str = ""


def _is_the_users(file: Any) -> bool:
    return (
        type(file) is str
        and "-packages/" not in file
        and not file.startswith((*_LIBRARY_FOLDERS, "<frozen "))
    )


class Roots:
    """`barriers` are the objects that the search must not enter on its way from another variable.

    Almost any object leads to a module, and from there to all of the heap. Stopping at a module's
    dictionary lets each of its variables be found by its own name instead.
    """

    def __init__(self, fixtures: Mapping[str, Any]) -> None:
        self.users = [Namespace(fixtures, VARIABLE, "a fixture")]
        self.users_arguments: list[Namespace] = []
        self.leftovers: list[Namespace] = []  # old outputs of a notebook, and the last traceback
        self.libraries_locals: list[Namespace] = []
        self.libraries: list[Namespace] = []
        self.barriers: dict[int, Any] = {}
        shells = peek.imported("IPython.core.interactiveshell", "InteractiveShell")
        self._shell: Any = shells.instance() if shells and shells.initialized() else None
        if self._shell is not None:
            self._add_notebook()
        self._add_modules()
        self._add_running_frames()
        self._add_exception(vars(sys).get("last_value"), "the last traceback")
        for error in _exceptions_being_handled():
            self._add_exception(error, "the traceback being handled")

    def _bar(self, value: Any) -> bool:
        """Returns whether it wasn't a barrier yet."""
        is_new = id(value) not in self.barriers
        self.barriers[id(value)] = value
        return is_new

    def _add_notebook(self) -> None:
        """IPython hides its own variables, such as `_` and `_3`, which repeat the outputs."""
        variables, hidden = self._shell.user_ns, self._shell.user_ns_hidden
        outputs = self._shell.history_manager.output_hist
        for each in self._shell, variables, outputs:
            self._bar(each)
        own = {
            name: value for name, value in list(variables.items()) if hidden.get(name) is not value
        }
        self.users.append(Namespace(own, VARIABLE))
        self.leftovers += (
            Namespace({f"Out[{number}]": value}, OUTPUT, f"the output of Cell In[{number}]")
            for number, value in list(outputs.items())
        )
        self.libraries += [
            Namespace(dict(variables), LIBRARY),
            Namespace(dict(vars(self._shell)), LIBRARY, prefix="get_ipython()."),
        ]

    def _add_modules(self) -> None:
        for name, module in sorted(
            sys.modules.copy().items(), key=lambda each: each[0] != "__main__"
        ):
            variables = peek.attributes_of(module)
            if not (self._bar(module) and self._bar(variables)):
                continue
            # An interactive session has no file.
            file = variables.get("__file__", "" if name == "__main__" else None)
            if _is_the_users(file):
                prefix = "" if name == "__main__" else f"{name}."
                self.users.append(Namespace(dict(variables), VARIABLE, prefix=prefix))
            else:
                self.libraries.append(Namespace(variables, LIBRARY, prefix=f"{name}."))

    def _add_running_frames(self) -> None:
        """A function's arguments are kept by its caller, so the caller's name for them is the
        one to change. They are searched after the other variables, and callers come first."""
        for innermost in peek.innermost_frames().values():
            for frame in reversed([*peek.stack_from(innermost)]):
                self._bar(frame)
                code, where = frame.f_code, self._local_of(frame, frame.f_lineno)
                variables = peek.locals_of(frame)
                names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                arguments = {name: variables.pop(name) for name in names if name in variables}
                if not _is_the_users(code.co_filename):
                    self.libraries_locals.append(Namespace(variables, LIBRARY, where))
                    self.libraries.append(Namespace(arguments, LIBRARY, where))
                    continue
                if self._bar(frame.f_globals):  # `exec` or a profiler is running the script.
                    self.users.append(Namespace(dict(frame.f_globals), VARIABLE))
                self.users.append(Namespace(variables, VARIABLE, where))
                self.users_arguments.append(Namespace(arguments, VARIABLE, where))

    def _add_exception(self, error: Any, title: str) -> None:
        """A traceback keeps the local variables of every function that the exception left."""
        seen = set()
        while peek.is_a(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            fields = vars(BaseException)
            step: TracebackType | None = fields["__traceback__"].__get__(error)
            while step is not None:
                if id(step.tb_frame) not in self.barriers:
                    where = self._local_of(step.tb_frame, step.tb_lineno)
                    variables = peek.locals_of(step.tb_frame)
                    self.leftovers.append(
                        Namespace(variables, TRACEBACK, where, "", f" in {title}")
                    )
                step = step.tb_next
            error = fields["__context__"].__get__(error)

    def _local_of(self, frame: FrameType, line: int | None) -> str:
        file = frame.f_code.co_filename
        if self._shell is not None and (cell := self._shell.compile.format_code_name(file)):
            file = " ".join(cell)
        return f"a local variable of {frame.f_code.co_name} at {file}:{line}"


def _exceptions_being_handled() -> list[Any]:
    """Python 3.9 gives only this thread's, and before 3.12 each is inside a tuple."""
    of_all_threads = getattr(sys, "_current_exceptions", lambda: {0: sys.exc_info()})
    return [each[1] if type(each) is tuple else each for each in of_all_threads().values()]
