"""Checks the search in a Python that has no framework, with an imitation of JAX's array."""

import gc
import sys
import types
import weakref

import spillway


class ArrayImpl:
    def __init__(self, size):
        self.size = size

    _arrays = property(lambda self: [self])

    def unsafe_buffer_pointer(self):
        return id(self)

    def on_device_size_in_bytes(self):
        return self.size

    def platform(self):
        return "gpu"


def work(argument):
    unbound = None
    del unbound
    local, in_a_cell = types.SimpleNamespace(kept=[ArrayImpl(2), ArrayImpl(2)]), ArrayImpl(3)
    own_copy, reference = locals(), weakref.ref(local.kept[0])
    own_copy.clear()

    def inner():
        return argument, in_a_cell, spillway.holders(seconds=60)

    found = {each["path"]: each["bytes"] for each in inner()[-1]}
    assert found == {"argument": 5, "local.kept": 4, "in_a_cell": 3}, found
    del local
    assert reference() is None and own_copy == {}


sys.modules["jax._src.array"] = types.SimpleNamespace(ArrayImpl=ArrayImpl)
gc.disable()
work(ArrayImpl(5))
