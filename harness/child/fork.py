"""A child process of the server, from both sides: it gets ready, waits for an order, and reports on it."""

import ctypes
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NoReturn

import torch
import triton

from harness.child.blame import Rejection, describe
from harness.child.isolation import isolate
from harness.errors import InputError
from harness.protocol import MESSAGES_FILE, OUTPUT_FILE, TASK_FILE, Message, Order, Role

PR_SET_PDEATHSIG = 1


class Fork:
    living: ClassVar[list["Fork"]] = []

    def __init__(self, role: Role, subject: str = "") -> None:
        self.subject, self.awaited = subject, 1
        self.home = tempfile.mkdtemp(prefix="kernel-search-") if role == "referee" else None
        self.channel, far_end = socket.socketpair()
        self.living.append(self)
        with far_end:
            self.pid = os.fork()
            if self.pid == 0:
                for fork in self.living:
                    fork.channel.close()  # Or a kernel could give orders to the referee.
                _live(far_end, role, self.home)

    def is_ready(self, timeout: float) -> bool:
        """Whether it waits for an order. It says so when it has started, and a referee after each."""
        with suppress(ConnectionError):
            if self.awaited and select.select([self.channel], [], [], timeout)[0]:
                self.awaited -= len(self.channel.recv(self.awaited))
        return not (self.awaited or self.has_exited)

    def give(self, order: Order) -> None:
        self.awaited += 1
        with suppress(ConnectionError):  # It has died, which its exit status will show.
            self.channel.sendall(f"{order.model_dump_json()}\n".encode())

    @property
    def has_exited(self) -> bool:
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def end(self) -> int:
        """Returns its exit status."""
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.living.remove(self)
        self.channel.close()
        if self.home:
            shutil.rmtree(self.home, ignore_errors=True)
        return status


def _live(channel: socket.socket, role: Role, home: str | None) -> NoReturn:
    try:
        os.setsid()
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        isolate(keep_root=role == "tool")
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if role == "kernel":
            _warm_up()
        channel.sendall(b".")
        for line in channel.makefile():
            last = _obey(Order.model_validate_json(line), home)
            if role != "referee" or last.kind not in ("done", "failure"):
                break
            channel.sendall(b".")
    finally:
        os._exit(0)


def _warm_up() -> None:
    """Start CUDA, and load what every check needs."""
    if torch.cuda.is_available():
        values = torch.randn(64, device="cuda")
        values.clone().uniform_().mul_(values).fill_(1).sum().item()
        triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()).hash()


def _obey(order: Order, home: str | None) -> Message:
    os.chdir(home or order.folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(Path.cwd())
    with (order.folder / OUTPUT_FILE).open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    with (order.folder / MESSAGES_FILE).open("a", buffering=1, encoding="utf-8") as file:
        for message in _messages(order.folder / TASK_FILE):
            file.write(f"{order.token} {message.model_dump_json()}\n")
    return message


def _messages(task_file: Path) -> Iterator[Message]:
    try:
        task, arguments = pickle.loads(task_file.read_bytes())
        task_file.unlink()  # It holds the seed.
        module, _, function = task.partition(".")
        for item in getattr(importlib.import_module(f"harness.child.{module}"), function)(*arguments):
            if isinstance(item, str):
                yield Message(kind="step", body=item)
            else:
                yield Message.model_validate_json(f'{{"kind": "result", "body": {item.model_dump_json()}}}')
    except Rejection as rejection:
        yield Message(kind="failure", body=rejection.failure.model_dump())
    except InputError as error:
        yield Message(kind="input_error", body=str(error))
    except Exception as error:
        yield Message(kind="machine_error", body=describe(error))
    else:
        yield Message(kind="done")
