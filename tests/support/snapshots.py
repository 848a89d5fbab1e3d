"""Memory snapshots in the shape that `torch.cuda.memory._dump_snapshot` writes, without PyTorch."""

from harness import MiB

BASE = 0x7F00_0000_0000
START_US = 1_700_000_000_000_000


def frame(name, line=1, filename="train.py"):
    return {"name": name, "filename": filename, "line": line}


def entry(action, address, size, frames=(), time_us=START_US):
    return {
        "action": action,
        "addr": address,
        "size": size,
        "stream": 0,
        "time_us": time_us,
        "frames": frames,
    }


def of_history(entries):
    return {"segments": [], "device_traces": [entries]}


def training(steps=3):
    """Each step keeps 2 MiB and frees 4 MiB again, so the peak is `2 * steps + 4` MiB."""
    native = [frame(f"at::native::op{at}()", 0, "??") for at in range(4)]
    callers = [frame("train", 30), frame("<module>", 41)]
    forward = [*native, frame("forward", 12, "modèle.py"), *callers]
    backward = [*native, frame("torch::autograd::Engine::execute()", 0, "??")]
    total = (2 * steps + 8) * MiB
    history, blocks = [entry("segment_alloc", BASE, total, forward)], []
    for step in range(steps):
        kept, time = BASE + 2 * MiB * step, START_US + 1000 * step
        history.append(entry("alloc", kept, 2 * MiB, list(forward), time))
        for action in "alloc", "free_requested", "free_completed":
            history.append(entry(action, kept + 2 * MiB, 4 * MiB, list(backward), time + 500))
        blocks.append(_block(kept, 2 * MiB, "active_allocated", forward))
    blocks.append(_block(BASE + 2 * MiB * steps, 8 * MiB, "inactive", []))
    history.append({"action": "oom", "size": 1 << 40, "device_free": 0, "frames": forward})
    segment = {"device": 0, "address": BASE, "total_size": total, "segment_pool_id": (0, 0)}
    return {
        "segments": [segment | {"is_expandable": False, "blocks": blocks}],
        "device_traces": [history, []],
        "allocator_settings": {
            "max_split_size": -1,
            "garbage_collection_threshold": 0.5,
            "roundup_power2_divisions": {"1": 0, "2": 0},
        },
        "external_annotations": [],
    }


def _block(address, size, state, frames):
    sizes = {"size": size, "requested_size": size}
    return {"address": address, **sizes, "state": state, "frames": frames}
