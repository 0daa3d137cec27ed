"""Running a task of `harness.child` in a process of its own, under limits of time, memory and output.

Importing torch takes seconds, so each mode keeps a server that has done it, and forks per task.
"""

import atexit
import os
import pickle
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Generic, Literal, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from harness import ROOT
from harness.errors import InputError, MachineError
from harness.evidence import Failure
from harness.machine import MEMORY_SETTING, check_disks, memory_limit, scratch_folder
from harness.protocol import MESSAGES_FILE, MOST_OUTPUT, OUTPUT_FILE, TASK_FILE, Message, Order, Role

Mode = Literal["compile", "interpret", "gpu"]
Result = TypeVar("Result", bound=BaseModel)

SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")
ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""Workers run side by side, where pools of threads would only spin against each other."""
ENVIRONMENTS: dict[Mode, dict[str, str]] = {
    "compile": {"TRITON_INTERPRET": "0", **ON_ONE_CORE},
    "interpret": {"TRITON_INTERPRET": "1", **ON_ONE_CORE},
    # Asking NVML, not CUDA, whether there is a GPU leaves the server fit to fork.
    "gpu": {"TRITON_INTERPRET": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
}


@dataclass
class Outcome(Generic[Result]):
    results: list[Result]
    failure: Failure | None


def run_child(
    mode: Mode,
    task: str,
    arguments: tuple[object, ...],
    result: type[Result],
    timeout: float,
    *,
    role: Role = "plain",
    subject: str = "",
) -> Outcome[Result]:
    """Run `task`, named as `module.function` under `harness.child`, allowing `timeout` for each step."""
    if role in ("kernel", "referee") and not keeps_processes(mode):
        role = "plain"
    with scratch_folder() as folder, alone(mode):
        (folder / TASK_FILE).write_bytes(pickle.dumps((task, arguments)))
        order = Order(
            folder=folder,
            timeout=timeout,
            memory_bytes=memory_limit(),
            token=secrets.token_hex(8),
            role=role,
            subject=subject,
        )
        ending = _server(mode).run(order)
        try:
            outcome = _read_outcome(order, result, ending)
        except (ValidationError, OSError):
            outcome = Outcome([], Failure(kind="crash", message="the process garbled its report"))
        if outcome.failure:
            check_disks(folder)
        return outcome


def python_path() -> str:
    """A PYTHONPATH under which a process in any folder finds what this one does."""
    given = [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    hiding = [path for path in given if path != ROOT and PathFinder.find_spec("harness", [str(path)])]
    paths = [*(path for path in given if path not in hiding), ROOT, *hiding]
    return os.pathsep.join(map(str, dict.fromkeys(paths)))


@cache
def keeps_processes(mode: Mode) -> bool:
    """Whether processes may wait with CUDA started. A card in an exclusive mode has room for one only."""
    command = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return mode == "gpu" and set(subprocess.check_output(command, timeout=60).split()) == {b"Default"}
    return False


def alone(mode: Mode) -> AbstractContextManager[object]:
    """Keeps this user's other searches and checks off the card while it is measured. It can be nested."""
    if mode != "gpu":
        return nullcontext()
    device = re.sub(r"\W", "-", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
    path = Path(tempfile.gettempdir(), f"kernel-search-{os.getuid()}-gpu-{device}.lock")
    # Asking often lets a waiter in between another's tasks.
    return FileLock(path, is_singleton=True).acquire(poll_interval=0.002)


def _read_outcome(order: Order, result: type[Result], ending: str) -> Outcome[Result]:
    results: list[Result] = []
    step = ""
    with (order.folder / MESSAGES_FILE).open("rb") as file:
        lines = file.read(MOST_OUTPUT).splitlines()
    for line in lines:
        token, _, text = line.partition(b" ")
        if not order.token.encode().startswith(token):
            return Outcome(results, Failure(kind="tampering", message="it wrote to the report", where=step))
        message = Message.model_validate_json(text)
        match message.kind:
            case "step":
                step = str(message.body)
            case "result":
                results.append(result.model_validate(message.body))
            case "failure":
                failure = Failure.model_validate(message.body)
                return Outcome(results, failure.model_copy(update={"where": step}))
            case "input_error":
                raise InputError(message.body)
            case "machine_error":
                raise MachineError(message.body)
            case "done":
                return Outcome(results, None)
    return Outcome(results, _early_end(order, ending).model_copy(update={"where": step}))


def _early_end(order: Order, ending: str) -> Failure:
    match ending:
        case "timeout":
            return Failure(kind="timeout", message=f"stopped after {order.timeout:g} s")
        case "memory":
            limit = f"{order.memory_bytes / 2**30:.3g} GiB of host memory ({MEMORY_SETTING})"
            return Failure(kind="resources", message=f"stopped for using more than {limit}")
        case "output":
            return Failure(
                kind="resources", message=f"stopped for printing more than {MOST_OUTPUT >> 20} MiB"
            )
    status = int(ending)
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    account = f"the process ended early: {cause}\n{_tail(order.folder / OUTPUT_FILE)}"
    return Failure(kind="crash", message=account.strip())


def _tail(path: Path, size: int = 2000) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")


class _Server:
    """The near end of `harness.child.server`, which ends, with its child, when this process does."""

    def __init__(self, mode: Mode) -> None:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (SECRET_NAME.search(name) or URL_WITH_PASSWORD.search(value))
        }
        environment["PYTHONPATH"] = python_path()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "harness.child.server", mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | ENVIRONMENTS[mode],
            text=True,
            start_new_session=True,
            cwd="/",
        )
        atexit.register(self.close)

    def run(self, order: Order) -> str:
        """The child's exit status, or the limit that it overran."""
        assert self.process.stdin
        assert self.process.stdout
        ending = ""
        try:
            print(order.model_dump_json(), file=self.process.stdin, flush=True)
            ending = self.process.stdout.readline().strip()
        finally:
            if not ending:
                self.close()
        if not ending:
            raise MachineError(f"the harness's process server ended with status {self.process.returncode}")
        return str(ending)

    def close(self) -> None:
        if self.process.returncode is None:
            self.process.communicate()


_servers: dict[tuple[Mode, str | None], _Server] = {}


def _server(mode: Mode) -> _Server:
    key = mode, os.environ.get("CUDA_VISIBLE_DEVICES") if mode == "gpu" else None
    if key not in _servers or _servers[key].process.poll() is not None:
        _servers[key] = _Server(mode)
    return _servers[key]
