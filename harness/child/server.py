"""Hands each task to a child process, and kills that when it passes a limit or the caller goes away.

Starting CUDA takes longer than most checks do. So the next kernel's process is started ahead of its task,
and the referee's, which never loads a kernel, stays for as long as the target is the same.
"""

import ctypes
import gc
import importlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from triton.runtime.cache import triton_key

from harness.child.fork import Fork
from harness.child.isolation import can_isolate
from harness.child.stand_in import load_meta_kernels
from harness.protocol import MESSAGES_FILE, MOST_OUTPUT, OUTPUT_FILE, Order, Overrun, Role

PR_SET_CHILD_SUBREAPER = 36
COMMON_TASKS = ("compile", "execute", "referee", "survey")
MEMORY_PERIOD = 0.2
MOST_IDLE = 60.0
"""After so many seconds with no task, the waiting processes give the GPU's memory back."""
MOST_STARTING = 60.0


def serve(mode: str) -> None:
    # Pay once for what every child would pay for. None of it may start CUDA or a thread.
    can_isolate()
    for module in COMMON_TASKS:
        importlib.import_module(f"harness.child.{module}")
    if mode != "interpret":
        triton_key()
    if mode != "gpu":
        load_meta_kernels()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # So that a daemon which a child starts can be found.
    gc.freeze()  # Children then neither copy nor search what they inherit.
    waiting: dict[Role, Fork] = {}
    while True:
        if not select.select([sys.stdin], [], [], MOST_IDLE)[0]:
            while waiting:
                waiting.popitem()[1].end()
        elif line := sys.stdin.readline():
            order = Order.model_validate_json(line)
            print(_carry_out(order, waiting), flush=True)
            if order.role in ("kernel", "referee") and "kernel" not in waiting:
                waiting["kernel"] = Fork("kernel")
        else:
            return


def _carry_out(order: Order, waiting: dict[Role, Fork]) -> Overrun | int:
    """The limit that the child overran, or its exit status."""
    (order.folder / MESSAGES_FILE).touch()
    (order.folder / OUTPUT_FILE).touch()
    child = _ready_child(order, waiting.pop(order.role, None))
    child.give(order)
    overrun = _supervise(child, order)
    if order.role == "referee" and not overrun and child.is_ready(timeout=0):
        waiting["referee"] = child
        return 0
    status = child.end()
    _kill_orphans()
    return overrun or status


def _ready_child(order: Order, waiting: Fork | None) -> Fork:
    """Failing the one that waits, a new one. It starts CUDA within its task, and can report what is wrong."""
    if waiting and waiting.subject == order.subject and waiting.is_ready(MOST_STARTING):
        return waiting
    if waiting:
        waiting.end()
    return Fork("plain" if order.role == "kernel" else order.role, order.subject)


def _supervise(child: Fork, order: Order) -> Overrun | None:
    with (order.folder / MESSAGES_FILE).open("rb") as messages, (order.folder / OUTPUT_FILE).open() as output:
        deadline, weighed = time.monotonic() + order.timeout, time.monotonic()
        while not (child.has_exited or child.is_ready(timeout=0)):
            if select.select([sys.stdin], [], [], 0.002)[0]:
                break  # The caller sends nothing during a task, so it has closed the pipe.
            if order.token.encode() in messages.read(MOST_OUTPUT):
                deadline = time.monotonic() + order.timeout
            if (now := time.monotonic()) > deadline:
                return "timeout"
            if max(messages.tell(), os.fstat(output.fileno()).st_size) > MOST_OUTPUT:
                return "output"
            if now > weighed + MEMORY_PERIOD:
                weighed = now
                if _outweighs([psutil.Process(child.pid), *_orphans()], order.memory_bytes):
                    return "memory"
    return None


def _outweighs(heads: list[psutil.Process], limit: int) -> bool:
    """Resident sizes count shared pages over again, but are much quicker to read than proportional ones."""
    family = list(heads)
    for head in heads:
        with suppress(psutil.Error):
            family += head.children(recursive=True)

    def total(size: Callable[[psutil.Process], int]) -> int:
        found = 0
        for process in family:
            with suppress(psutil.Error):
                found += size(process)
        return found

    return total(lambda p: p.memory_info().rss) > limit and total(lambda p: p.memory_full_info().pss) > limit


def _orphans() -> list[psutil.Process]:
    known = {fork.pid for fork in Fork.living}
    return [process for process in psutil.Process().children() if process.pid not in known]


def _kill_orphans() -> None:
    while orphans := _orphans():
        for orphan in orphans:
            os.kill(orphan.pid, signal.SIGKILL)
            os.waitpid(orphan.pid, 0)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        serve(sys.argv[1])
    while Fork.living:
        Fork.living[0].end()
    _kill_orphans()
    os._exit(0)  # Tearing torch down would take a second.
