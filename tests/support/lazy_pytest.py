"""Spares a test's child program the import of pytest, which takes longer than most tests do.

The child imports the test's module for one function, and that module imports pytest for its
decorators. A child that imports this module first gets decorators that do nothing. Any other name,
such as `pytest.raises`, loads the real pytest when it is first used.
"""

import sys


def _decorator(*arguments, **options):
    """Serves both as `@decorator` and as `@decorator(...)`, and leaves the function as it is."""
    is_applied = len(arguments) == 1 and callable(arguments[0]) and not options
    return arguments[0] if is_applied else _decorator


class _Marks:
    def __getattr__(self, name):
        return _decorator


class _LazyPytest:
    __spec__ = None  # `import` asks for this.
    mark = _Marks()
    fixture = param = staticmethod(_decorator)

    def __getattr__(self, name):
        if sys.modules["pytest"] is self:
            del sys.modules["pytest"]
        import pytest

        return getattr(pytest, name)


sys.modules.setdefault("pytest", _LazyPytest())
