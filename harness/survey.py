"""What must be known before any kernel is judged: the GPU, and whether the target works."""

import shutil
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

from harness import ROOT, architectures
from harness.architectures import Architecture
from harness.errors import InputError, MachineError
from harness.evidence import Card, Failure, Record
from harness.jobs import DEFAULT_TIMEOUT, source_hash
from harness.sandbox import Mode, run_child
from harness.target import BUILT_IN, Outline, Target

DRIVER_VERSION = Path("/proc/driver/nvidia/version")


class Room(Record):
    """In bytes of the GPU's memory."""

    free: int
    total: int


def find_card() -> Card | None:
    """The first visible GPU, if torch can use it."""
    if not (Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")):
        return None
    outcome = run_child("gpu", "survey.cards", (), Card, DEFAULT_TIMEOUT)
    if outcome.failure:
        raise MachineError(f"the GPU does not answer: {outcome.failure.headline}")
    return next(iter(outcome.results), None)


def check_room(failure: Failure | None) -> None:
    """After a task on the GPU has ended. No kernel is blamed for the memory that other programs hold."""
    if failure and failure.kind == "resources":
        for room in run_child("gpu", "survey.room", (), Room, DEFAULT_TIMEOUT).results:
            if room.free < room.total / 2:
                held, total = (room.total - room.free) / 2**30, room.total / 2**30
                raise MachineError(
                    f"out of memory: other programs hold {held:.0f} of the GPU's {total:.0f} GiB"
                )


@cache
def software_fingerprint() -> str:
    """Of what machines must share to work on one run: the harness, its rules, Triton and torch's release."""
    code = [path for path in ROOT.glob("harness/**/*.py") if BUILT_IN not in path.parents]
    texts = [
        path.read_text(encoding="utf-8") for path in [*sorted(code), *sorted(ROOT.glob("rules/**/*.yaml"))]
    ]
    return source_hash(repr([version("torch").partition("+")[0], version("triton"), *texts]))


@cache
def toolchain_fingerprint() -> str:
    """Of all that a verdict depends on here: that software, torch's build, and the GPU's driver."""
    driver = DRIVER_VERSION.read_text(encoding="utf-8") if DRIVER_VERSION.exists() else ""
    return source_hash(repr([software_fingerprint(), version("torch"), driver]))


def choose_architecture(name: str | None, card: Card | None) -> Architecture:
    """The one asked for, else the card's, else the default."""
    return architectures.find_architecture(name or (card.arch if card else architectures.DEFAULT))


def outline_target(target: Target, arch: Architecture, card: Card | None, timeout: float) -> Outline:
    """Load the target and audit it. Raises InputError if it is broken, or would pass wrong kernels."""
    return _outline(target.name, target.source, arch, card is not None, max(timeout, 30))


@lru_cache(maxsize=16)
def _outline(name: str, source: str, arch: Architecture, on_gpu: bool, timeout: float) -> Outline:
    """A variation or a hidden shape that ends the process is left out of the next try."""
    mode: Mode = "gpu" if on_gpu else "interpret"
    target, spoilt = Target(name=name, source=source), list[str]()
    while True:
        outcome = run_child(mode, "survey.outline", (target, arch, on_gpu, spoilt), Outline, timeout)
        if outcome.failure is None:
            return outcome.results[0]
        if outcome.failure.where in ("", *spoilt):
            raise InputError(f"target {name} did not load: {outcome.failure.headline}")
        spoilt.append(outcome.failure.where)
