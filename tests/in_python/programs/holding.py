"""PyTorch programs that keep tensors in known ways. Each checks `spillway.holders()` itself.

usage: holding.py PROGRAM...
"""

import functools
import gc
import sys
import threading
import time
import weakref

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import spillway

MiB = 1 << 20


def tensor(mebibytes=1):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")


def mebibytes_by_path():
    found = spillway.holders(seconds=60)
    assert found == sorted(found, key=lambda each: -each["bytes"])
    return {each["path"]: round(each["bytes"] / MiB) for each in found}


def expect(wanted):
    assert (found := mebibytes_by_path()) == wanted, found


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU()).cuda()
        self.optimiser = torch.optim.Adam(self.model.parameters())
        self.history = {"logits": [tensor(2) for _ in range(9)], "loss": [tensor(), tensor(2)]}


class Slotted:
    __slots__ = ("kept",)


def attributes_and_containers():
    trainer, slotted = Trainer(), Slotted()
    trainer.model(torch.zeros(1, 512).cuda()).sum().backward()
    trainer.optimiser.step()
    trainer.model[1].seen = [tensor(2), tensor(3)]
    slotted.kept = {("layer", 3): [tensor(3), tensor(3)]}
    sessions = {number: (tensor(), tensor()) for number in range(10)}
    expect(
        {
            "sessions": 2 * len(sessions),
            'trainer.history["logits"]': 18,
            'slotted.kept["layer", 3]': 6,
            "trainer.model[1].seen": 5,
            'trainer.history["loss"]': 3,
            "trainer.model": 2,  # with its gradient
            "trainer.optimiser": 2,
        }
    )


def hidden_places():
    def hook_that_keeps(seen):
        return lambda: seen

    def batches():
        batch = tensor(6)
        yield len(batch)

    @functools.lru_cache
    def load(_name):
        return tensor(4)

    hook, loader = hook_that_keeps([tensor(2), tensor(3)]), batches()
    next(loader), load("a"), load("b")
    torch.kept_by_a_library = tensor(7)
    Trainer.shared = [tensor(4), tensor(5)]
    expect(
        {
            "Trainer.shared": 9,
            "load": 8,
            "torch.kept_by_a_library": 7,
            "loader.<local variable batch>": 6,
            "hook.<closure variable seen>": 5,
        }
    )
    del hook, torch.kept_by_a_library, Trainer.shared


def an_argument_is_named_as_its_caller_keeps_it():
    def record(_log, _only_here):
        expect({'run["log"]': 6, "_only_here": 2})

    run = {"log": [tensor(3), tensor(3)]}
    record(run["log"], tensor(2))


def graphs_are_not_read_during_a_backward_pass():
    weight, during = torch.zeros(MiB // 4, device="cuda", requires_grad=True), []
    kept, loss = weight.exp().sum(), weight.sum()
    loss.register_hook(lambda _: during.extend(mebibytes_by_path()))
    loss.backward()
    assert "kept" in during, kept
    expect({"weight": 2, "kept (through its autograd graph)": 1, "loss": 0})


def shared_storage():
    whole = tensor(8)
    views = [whole[:10], whole[10:], whole.detach()]
    expect({"whole": 8})
    del whole
    ((found),) = spillway.holders(seconds=60)
    assert (found["path"], found["bytes"], found["tensors"]) == ("views", 8 * MiB, 1), views


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(tensor(3))
        ctx.note = tensor(2)
        return values * 2


def autograd_graphs():
    weight, total_loss = torch.zeros(MiB // 4, device="cuda", requires_grad=True), 0
    for _ in range(10):
        total_loss = total_loss + Doubling.apply(weight).exp().sum()
    expect({"total_loss (through its autograd graph)": 60, "weight": 1})


def the_last_traceback():
    def load():
        model = nn.Linear(1024, 1024, bias=False).cuda()
        raise KeyError(type(model))

    try:
        load()
    except KeyError as error:
        sys.last_value = error
    (found,) = spillway.holders(seconds=60)
    assert (found["path"], found["bytes"]) == ("model in the last traceback", 4 * MiB)
    assert found["where"].startswith("a local variable of load at ")
    optimiser = torch.optim.SGD(
        sys.last_value.__traceback__.tb_next.tb_frame.f_locals["model"].parameters()
    )
    expect({"optimiser": 4})  # Replacing the traceback would now free nothing.
    del sys.last_value, optimiser


def another_threads_variable():
    def work():
        batch = tensor(5)
        steps.wait(), steps.wait()
        del batch

    steps = threading.Barrier(2)
    (thread := threading.Thread(target=work)).start()
    steps.wait()
    expect({"batch": 5})
    steps.wait(), thread.join()


def none_of_the_programs_code_runs():
    calls = []

    def spying(name, original):
        def method(*arguments, **keywords):
            calls.append(name)
            return original(*arguments, **keywords)

        return method

    def spy(base, metaclass=type):
        names = "__getattribute__", "__repr__", "__eq__", "__hash__", "__iter__", "__len__", "items"
        methods = {
            name: spying(name, getattr(base, name)) for name in names if getattr(base, name, None)
        }
        return metaclass("Spy", (base,), methods)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            calls.append("__torch_function__")
            return super().__torch_function__(*arguments)

    record = spy(object, spy(type))()
    record.table = spy(dict)({spy(object)(): spy(list)([tensor(2), tensor(2)])})
    subclassed = tensor(3).as_subclass(Subclass)
    weight = torch.zeros(MiB // 4, device="cuda", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, spying("unpack", torch.clone)):
        hooked = (weight * 2).sin().sum()
    recomputed = checkpoint(spying("recompute", torch.sin), weight * 2, use_reentrant=False).sum()
    calls.clear()
    found = mebibytes_by_path()
    assert calls == []
    graphs = {f"{name} (through its autograd graph)": 1 for name in ("hooked", "recomputed")}
    assert found == {"record.table[<Spy>]": 4, "subclassed": 3, "weight": 1} | graphs, found
    del subclassed, hooked, recomputed


def nothing_is_kept_alive():
    gc.disable()
    kept, loss = [tensor()], torch.zeros(MiB, device="cuda", requires_grad=True).exp().sum()
    reference, before = weakref.ref(kept[0]), torch.cuda.memory_allocated()
    found = spillway.holders(seconds=60)
    del kept, loss
    assert reference() is None and before - torch.cuda.memory_allocated() >= 9 * MiB, found
    assert not gc.isenabled()
    gc.enable()


def many_groups():
    trainers = type("Many", (), {f"entry_{at}": [tensor(), tensor()] for at in range(110)})()
    holder = Trainer.__new__(Trainer)
    vars(holder).update(
        {name: each for name, each in vars(type(trainers)).items() if "entry" in name}
    )
    found = mebibytes_by_path()
    assert found["(10 smaller groups)"] == 20 and sum(found.values()) == 220


def ten_million_objects():
    """The clock ticks once for each look at it, so the machine's speed doesn't matter."""
    gc.disable()
    data_set = [[] for _ in range(10_000_000)]
    loss = torch.zeros(MiB, device="cuda", requires_grad=True).exp().sum()
    ticks = iter(range(1 << 60))
    time.monotonic = lambda: next(ticks) / 1000
    *found, last = spillway.holders()
    assert time.monotonic() < 4 and "stopped at its limit of 4 s" in last["path"], data_set[0]
    assert [each["path"] for each in found] == ["loss (through its autograd graph)"]
    reference = weakref.ref(loss)
    del loss
    assert reference() is None


for program in sys.argv[1:]:
    globals()[program]()
    gc.collect()
    print(program, flush=True)
