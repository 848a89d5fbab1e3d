"""Handles of `cuMemCreate` on a host with several NUMA nodes.

The simulator gives the nodes their capacities. Spillway learns of them from the kernel's files, so
the programs run under bubblewrap, with made-up files in the place of those.
"""

import os
import shutil
from ctypes import byref, c_int, c_size_t, c_uint64

import pytest

from driver import INVALID_VALUE, ON_HOST_NODE, OUT_OF_MEMORY, POSIX_FD, device_report
from harness import MiB, command_for, lacking, play, run, warnings_in

SIZE = 16 * MiB


def mebibytes_on_nodes(cuda):
    bytes_on_node = cuda.simulator("simcuda_bytes_on_node")
    bytes_on_node.restype = c_size_t
    return [bytes_on_node(node) // MiB for node in range(3)]


def play_on_three_nodes(program, folder, *arguments, capacities, cpuset="0-2", **options):
    """The device's nearest node is 0, and node 2 is nearer to that than node 1 is."""
    files = {"online": "0-2", "has_memory": "0-2", "node0/distance": "10 32 12"}
    (folder / "nodes/node0").mkdir(parents=True)
    for name, text in files.items():
        (folder / "nodes" / name).write_text(f"{text}\n")
    (folder / "status").write_text(f"Mems_allowed_list:\t{cpuset}\n")
    sandbox = [
        shutil.which("bwrap") or lacking("bubblewrap is not installed"),
        *("--dev-bind", "/", "/"),
        *("--ro-bind", folder / "nodes", "/sys/devices/system/node"),
        *("--ro-bind", folder / "status", "/proc/self/status"),
    ]
    options = {"device_limit": 0, "SIMCUDA_HOST_NODES": capacities} | options
    return run([*sandbox, *command_for(program, *arguments)], folder, **options)


def ask_each_node(cuda):
    def create_on(node):
        properties = (c_int * 8)(1, 0, ON_HOST_NODE, node)
        return cuda.result("cuMemCreate", byref(handle), SIZE, properties, 0)

    handle = c_uint64()
    assert create_on(2) == create_on(3) == INVALID_VALUE
    assert [create_on(0), create_on(0), create_on(1)] == [0, OUT_OF_MEMORY, 0]
    address = cuda.map_physical(handle.value, SIZE)
    cuda.call("cuMemRelease", handle)
    assert mebibytes_on_nodes(cuda) == [16, 16, 0]
    cuda.call("cuMemUnmap", address, SIZE)
    assert mebibytes_on_nodes(cuda) == [16, 0, 0]


def test_the_simulator_takes_a_handle_from_the_named_node_alone(tmp_path):
    play(ask_each_node, tmp_path, preload=False, SIMCUDA_HOST_NODES="30,100,refused")


def fill_the_nodes(cuda):
    handles = []
    for expected in [16, 0, 0], [16, 0, 16], [16, 0, 32], [16, 16, 32]:
        handles.append(cuda.create(SIZE, handle_types=POSIX_FD))
        assert mebibytes_on_nodes(cuda) == expected
    assert cuda.try_create(SIZE) == OUT_OF_MEMORY
    assert device_report()["bytes_spilled"] == 4 * SIZE

    cuda.call("cuMemRelease", handles.pop(0))
    handles.append(cuda.create(SIZE))
    assert mebibytes_on_nodes(cuda) == [16, 16, 32]
    for handle in handles:
        cuda.write(address := cuda.map_physical(handle, SIZE), content := os.urandom(100))
        assert cuda.read(address, 100) == content and cuda.attribute(address, "device") == 0


@pytest.mark.parametrize("features", ["managed", "managed,no-host-export"])
def test_handles_fill_the_nodes_nearest_first(features, tmp_path):
    done = play_on_three_nodes(fill_the_nodes, tmp_path, capacities="20,16,32", features=features)
    assert "cuMemCreate on the host returned CUDA_ERROR_OUT_OF_MEMORY" in warnings_in(done)[-1]


def create_one(cuda, expected):
    cuda.create(SIZE)
    assert mebibytes_on_nodes(cuda) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"capacities": "0,64,0"}, [0, 16, 0]),
        ({"capacities": "0,64,0", "device_limit": "6M"}, [0, 10, 0]),
        ({"capacities": "0,64,refused"}, [0, 16, 0]),
        ({"capacities": "64,64,64", "cpuset": "1-2"}, [0, 0, 16]),
    ],
    ids=["the probe", "the probe of seams", "a refused node", "a cpuset"],
)
def test_it_moves_on_to_a_node_that_can_serve(options, expected, tmp_path):
    (line,) = warnings_in(play_on_three_nodes(create_one, tmp_path, expected, **options))
    assert "spills to" in line


def be_refused(cuda):
    assert cuda.try_create(SIZE) == OUT_OF_MEMORY
    assert mebibytes_on_nodes(cuda) == [0, 0, 0] and device_report()["bytes_spilled"] == 0


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"capacities": "8,refused,refused"}, "on the host returned CUDA_ERROR_OUT_OF_MEMORY"),
        ({"capacities": "0,refused,refused"}, "cuMemCreate returned CUDA_ERROR_OUT_OF_MEMORY"),
        ({"capacities": "8,64,64", "cpuset": "0"}, "returned CUDA_ERROR_OUT_OF_MEMORY"),
        ({"capacities": "64,refused,refused", "cpuset": "1-2"}, "may also require NUMA node 0"),
        ({"capacities": "64,64,64", "cpuset": "3"}, "allowed to use any of the host's NUMA nodes"),
    ],
)
def test_where_no_node_can_serve_one_line_says_why(options, why, tmp_path):
    (line,) = warnings_in(play_on_three_nodes(be_refused, tmp_path, **options))
    assert "16.0 MiB by cuMemCreate can't spill" in line and why in line


def create_wrongly(cuda):
    assert cuda.try_create(SIZE + 1) == INVALID_VALUE


def test_a_wrong_request_still_gets_the_drivers_error(tmp_path):
    assert play_on_three_nodes(create_wrongly, tmp_path, capacities="64,64,64").stderr == ""
