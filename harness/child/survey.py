"""Tasks: look the machine over, and try a target out."""

import importlib
from collections.abc import Iterator
from contextlib import suppress

import torch

from harness.architectures import Architecture
from harness.child.audit import Audit
from harness.child.blame import INSTALL, Rejection
from harness.child.isolation import can_isolate
from harness.child.operation import Operation
from harness.child.stand_in import stand_in
from harness.doctor import Symptom
from harness.errors import InputError
from harness.evidence import Card
from harness.survey import Room
from harness.target import Outline, Target

SMALL_VALUES = 2**22
"""A timed shape with no more input or output values than this stands in for missing CHECK_SHAPES."""


def cards() -> Iterator[Card]:
    if torch.version.cuda and torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        yield Card(name=torch.cuda.get_device_name(), arch=f"sm_{major}{minor}")


def room() -> Iterator[Room]:
    free, total = torch.cuda.mem_get_info()
    yield Room(free=free, total=total)


def symptoms() -> Iterator[Symptom]:
    if can_isolate():
        yield Symptom(part="isolation", state="kernels have no network")
    else:
        remedy = "kernels share your network: allow user namespaces, or run in a container"
        yield Symptom(part="isolation", state="none", remedy=remedy)
    try:
        major, minor = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()[1:]
        yield Symptom(part="NVRTC", state=f"{major}.{minor}")
    except (ImportError, RuntimeError):
        yield Symptom(part="NVRTC", state="not found", remedy=f"CUDA C++ cannot be compiled: {INSTALL}")


def outline(target: Target, arch: Architecture, on_gpu: bool, spoilt: list[str]) -> Iterator[str | Outline]:
    """`spoilt` names the trials that have ended an earlier process."""
    device = "cuda" if on_gpu else "cpu"
    with stand_in(arch, device):
        operation = Operation(target, device)
    small = list(operation.check_shapes) or [s for s in operation.shapes if _is_small(operation, arch, s)]
    first = next(iter(operation.shapes))
    found = Outline(
        shapes=list(operation.shapes),
        check_shapes=list(operation.check_shapes),
        small_shapes=small,
        baselines=list(operation.definition.BASELINES),
    )
    if small or on_gpu:
        with stand_in(arch, device):
            yield from Audit(operation, small or [first], spoilt).extend(found)
        return
    # On meta tensors, a reference that needs values goes untried.
    with suppress(Rejection), stand_in(arch, "meta"):
        operation = operation.on("meta")
        inputs = operation.inputs(first, seed=0)
        operation.expected(inputs)
        operation.least_work(inputs)
    yield found


def _is_small(operation: Operation, arch: Architecture, shape: str) -> bool:
    """A reference that needs values cannot show its outputs' sizes, and goes by its inputs'."""
    operation, values = operation.on("meta"), None
    with suppress(Rejection), stand_in(arch, "meta"):
        inputs = operation.inputs(shape, seed=0)
        values = sum(value.numel() for value in inputs.values() if torch.is_tensor(value))
        with suppress(InputError):
            values = max(values, sum(output.numel() for output in operation.expected(inputs)))
    return values is not None and values <= SMALL_VALUES
