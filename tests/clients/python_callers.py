"""Allocates from each kind of Python code. Each size is told by the line that asks for it.

usage: python_callers.py once|together|stress
"""

import asyncio
import atexit
import ctypes
import dis
import importlib
import os
import sys
import threading

RELEASING, HOLDING = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")  # the GIL
context, pointer = ctypes.c_void_p(), ctypes.byref(ctypes.c_uint64())
RELEASING.cuInit(0)
RELEASING.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
RELEASING.cuCtxSetCurrent(context)


def plain():
    RELEASING.cuMemAlloc_v2(pointer, 1001)


def größe_模型():
    HOLDING.cuMemAlloc_v2(pointer, 1002)


def generator():
    yield
    yield RELEASING.cuMemAlloc_v2(pointer, 1003)


async def coroutine():
    await asyncio.sleep(0)
    RELEASING.cuMemAlloc_v2(pointer, 1004)


def in_a_thread():
    RELEASING.cuCtxSetCurrent(context)
    RELEASING.cuMemAlloc_v2(pointer, 1005)


def at_exit():
    RELEASING.cuMemAlloc_v2(pointer, 1006)


class Late:
    def __del__(self, allocate=RELEASING.cuMemAlloc_v2, pointer=pointer):
        allocate(pointer, 1007)


def once():
    plain()
    größe_模型()
    list(generator())
    asyncio.run(coroutine())
    thread = threading.Thread(target=in_a_thread)
    thread.start()
    thread.join()
    # The code of each is freed before the next is made, perhaps at the same address.
    for cell in range(3):
        source = "\n" * cell + f"HOLDING.cuMemAlloc_v2(pointer, {2000 + cell})"
        exec(compile(source, f"<cell {cell}>", "exec"))


def hot(driver, size):
    address = ctypes.c_uint64()
    for _ in range(100):
        driver.cuMemAlloc_v2(ctypes.byref(address), size)  # freed
        driver.cuMemFree_v2(address)
    driver.cuMemAlloc_v2(ctypes.byref(address), size)  # kept


def handed_around(driver):
    """A generator that each thread resumes once, so it moves between their copies of its code."""
    while True:
        size = yield
        driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), size)  # resumed


def work(number, all_ready, shared, its_lock):
    driver, size = (RELEASING, HOLDING)[number % 2], 10000 + number
    driver.cuCtxSetCurrent(context)
    # Each thread has its own caller, and so its own stacks in the report.
    caller = compile("\n" * number + "hot(driver, size)", f"<thread {number}>", "exec")
    resumer = compile("\n" * number + "shared.send(size)", f"<thread {number}>", "exec")
    names = {"hot": hot, "driver": driver, "size": size, "shared": shared}
    exec(caller, names)  # Later threads start meanwhile, and need their own copies of `hot`.
    all_ready.wait()
    exec(caller, names)
    with its_lock:
        exec(resumer, names)
    if sys.version_info >= (3, 14) and "t" in sys.abiflags and "tlbc" not in sys._xoptions:
        # Check that Python has specialized this thread's own copy. `dis` shows only the original.
        own_copy = importlib.import_module("_testinternalcapi").get_tlbc(hot)
        assert dis._all_opmap["FOR_ITER_RANGE"] in own_copy[::2]


def together():
    """The main thread and 19 others run the same functions at once.

    Free-threaded 3.14 starts with room for 16 copies of a function's bytecode, so it has to
    replace the array of copies. This prints whether the GIL was in use.
    """
    count, shared = 20, handed_around(RELEASING)
    next(shared)
    common = threading.Barrier(count), shared, threading.Lock()
    threads = [threading.Thread(target=work, args=(n, *common)) for n in range(1, count)]
    for thread in threads:
        thread.start()
    work(0, *common)
    for thread in threads:
        thread.join()
    print("GIL" if getattr(sys, "_is_gil_enabled", lambda: True)() else "no GIL")


def churn(driver, depth):
    if depth:
        return next(churn(driver, depth - 1) for _ in "1")
    address = ctypes.c_uint64()
    eval(
        compile("d.cuMemAlloc_v2(a, 64)", "<new>", "eval"),
        {"d": driver, "a": ctypes.byref(address)},
    )
    return driver.cuMemFree_v2(address)


def churn_for_good(driver, enough):
    driver.cuCtxSetCurrent(context)
    for turn in range(1 << 60):
        churn(driver, turn % 90)
        if turn == 150:
            enough.release()


def stress():
    """The threads are still allocating while the interpreter forks, and while it ends."""
    sys.setswitchinterval(1e-5)
    enough = threading.Semaphore(0)
    for driver in [RELEASING, RELEASING, HOLDING] * 2:
        threading.Thread(target=churn_for_good, args=(driver, enough), daemon=True).start()
    for _ in range(6):
        enough.acquire()
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


late = Late()
atexit.register(at_exit)
globals()[sys.argv[1]]()
