"""Loading users' files, and telling whose fault an exception is."""

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from harness.evidence import Failure, FailureKind

MESSAGE_LIMIT = 4000
KERNEL_FILE, TARGET_FILE = "candidate.py", "target.py"
BINDINGS = ("cuda", "cuda.bindings", "cuda.pathfinder")
INSTALL = "pip install 'kernel-search[cuda]'"
WANTS_GPU = re.compile(
    "not compiled with CUDA|compiled without CUDA|no NVIDIA driver|No CUDA GPUs|no CUDA-capable device"
    "|driver version is insufficient|ATen_cuda|accelerator (device|backend)|dummy base class"
    "|has no attribute '_cuda_|device type meta|wrap_triton only works"
)
"""How torch's builds say that something takes a real GPU. They have no exception type for it."""
CARD_IS_FULL = re.compile(r"CUDA(?: error|\]): out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED")
"""As CUDA and its libraries say it, through torch, Triton or the bindings."""


class Rejection(Exception):
    """Ends a task with a failure of the kernel."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        printable = message[:MESSAGE_LIMIT].encode(errors="replace").decode()
        self.failure = Failure(kind=kind, message=printable)


def load_module(source: str, filename: str) -> ModuleType:
    """Import `source` from a real file in the task's folder, where Triton can read it back."""
    path = Path(filename).absolute()
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(f"_{path.stem}", path)
    assert spec
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def blame_kernel(kind: FailureKind = "runtime") -> Iterator[None]:
    """Turn whatever is raised inside into a Rejection. The caller then asks whether a disk was at fault."""
    try:
        yield
    except Rejection:
        raise
    except (CompilationError, PTXASError) as error:
        raise Rejection("compile", describe(error)) from error
    except OutOfResources as error:
        raise Rejection("limit", describe(error)) from error
    except InterpreterError as error:
        # The kernel has compiled by now, so this is a limit of the interpreter.
        message = f"Triton's interpreter cannot run this kernel: {describe(error)}"
        raise Rejection("unsupported", message) from error
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise Rejection("resources", describe(error)) from error
        if isinstance(error, ImportError) and error.name in BINDINGS and not _has_bindings():
            raise Rejection("unsupported", f"CUDA C++ needs NVRTC and its bindings: {INSTALL}") from error
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "" and WANTS_GPU.search(str(error)):
            raise Rejection("unsupported", f"its host code needs a real GPU: {describe(error)}") from error
        # Known by name, as harness.cuda is imported only where it is used.
        kind = "compile" if type(error).__name__ == "CudaCompileError" else kind
        raise Rejection(kind, describe(error)) from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(CARD_IS_FULL.search(str(error)))


def _has_bindings() -> bool:
    return all(map(importlib.util.find_spec, BINDINGS))


def describe(error: BaseException) -> str:
    """The root cause on the first line, then Triton's excerpts and the user's lines that led to it."""
    excerpts = []
    while isinstance(error, CompilationError | InterpreterError) and error.__cause__:
        if isinstance(error, CompilationError):
            excerpts.append(str(error))
        error = error.__cause__
    cause = str(error).strip()
    if isinstance(error, CompilationError) and error.error_message:
        cause = f"{error.error_message}\n{cause.removesuffix(error.error_message).strip()}"
    if isinstance(error, PTXASError):
        cause = "\n".join(re.findall(r"(?:error|fatal) +: (.*)", cause)) or cause
    # A launch's error is caught below the user's code, which is then on the stack and not in the traceback.
    lines = [
        f"{name}, line {frame.lineno}: {frame.line}"
        for frame in traceback.extract_stack() + traceback.extract_tb(error.__traceback__)
        if (name := Path(frame.filename).name) in (KERNEL_FILE, TARGET_FILE)
    ]
    return "\n".join([f"{type(error).__name__}: {cause}", *excerpts[-1:], *lines[-4:]])
