"""Passing outputs from the kernel's process to the referee's: in a tray of GPU memory, or else in files.

A verdict's outputs come to gigabytes, which take seconds through the host and milliseconds on the card.
"""

import ctypes
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness.child.blame import Rejection, blame_kernel
from harness.child.compare import as_outputs
from harness.child.stand_in import ALIGNMENT
from harness.child.timing import cuda_driver
from harness.jobs import Calls, Tray

LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class Handover:
    """Each call's file lists its outputs: their values, or where those are in the tray."""

    def __init__(self, calls: Calls, tray: Tensor | None) -> None:
        self.calls, self.tray, self.used = calls, tray, 0

    def put(self, outputs: list[Tensor], index: int, call: str) -> None:
        with self._file(index, call).open("wb") as file:
            torch.save(list(map(self._pack, outputs)), file)
        if self.calls.on_gpu:
            torch.cuda.synchronize()

    def take(self, index: int, call: str) -> list[Tensor]:
        """The kernel's process wrote the file, and could have written anything."""
        if not (path := self._file(index, call)).is_file():
            raise Rejection("tampering", "its outputs were not saved")
        with blame_kernel("tampering"):
            listed = torch.load(path, map_location="cpu", weights_only=True)
            outputs = as_outputs([x if torch.is_tensor(x) else self._place(*x) for x in listed])
            assert all(x.layout == torch.strided and not x.is_meta for x in outputs), "they hold no values"
        return [output.to(self.calls.device) for output in outputs]

    def _pack(self, output: Tensor) -> Any:
        if self.tray is None or self.used + output.nbytes > len(self.tray):
            return output.to("cpu", copy=True)  # A copy, so that a view does not bring its storage along.
        place = self.used, output.dtype, list(output.shape)
        self._place(*place).copy_(output)
        self.used += room(output)
        return place

    def _place(self, start: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
        assert self.tray is not None, "there is no tray"
        return self.tray[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _file(self, index: int, call: str) -> Path:
        return self.calls.outputs / f"{index}-{call}.pt"


def room(output: Tensor) -> int:
    return -(-output.nbytes // ALIGNMENT) * ALIGNMENT


class Lender:
    """The referee's side. The memory is not torch's, as a handle to that would show its other tensors too."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None

    def lend(self, size: int, cases: int) -> Tray | None:
        self.free()
        address, handle = ctypes.c_uint64(), _Handle()
        if cuda_driver().cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
            return None
        self.memory = _bytes_at(address.value, size).zero_()
        torch.cuda.synchronize()
        if cuda_driver().cuIpcGetMemHandle(ctypes.byref(handle), address):
            self.free()
            return None
        return Tray(handle=bytes(handle).hex(), size=size, cases=cases)

    def free(self) -> None:
        if self.memory is not None:
            torch.cuda.synchronize()
            cuda_driver().cuMemFree_v2(ctypes.c_uint64(self.memory.data_ptr()))
        self.memory = None


def borrow(tray: Tray) -> Tensor | None:
    """None where processes cannot share the card's memory."""
    address, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(tray.handle))
    torch.cuda.synchronize()  # The driver needs a current context.
    if cuda_driver().cuIpcOpenMemHandle_v2(ctypes.byref(address), handle, LAZY_PEER_ACCESS):
        return None
    return _bytes_at(address.value, tray.size)


def _bytes_at(address: int, size: int) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
