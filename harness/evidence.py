"""The evidence packet: everything that the harness has established about one kernel."""

import math
from dataclasses import dataclass
from statistics import geometric_mean, quantiles
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, computed_field

Knobs = dict[str, JsonValue]
"""Values for some of a kernel's knobs. The rest keep their defaults."""

Feature = Literal["tensor cores", "async copies", "vector loads"]
Method = Literal["cuda_graph", "cuda_events"]
Verdict = Literal["passed", "rejected", "unverified"]
FailureKind = Literal[
    "import",
    "interface",
    "compile",
    "limit",
    "runtime",
    "crash",
    "timeout",
    "wrong_output",
    "out_of_bounds",
    "fallback",
    "too_fast",
    "tampering",
    "resources",
    "contract",
    "unsupported",
]


class Record(BaseModel):
    """Immutable data that survives a trip through JSON, infinities included."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Failure(Record):
    kind: FailureKind
    message: str
    where: str = ""
    """The shape and knobs at which it happened, if it happened at one."""
    rule: str | None = None
    """The hard limit in rules/ that was broken, if one was."""

    @property
    def headline(self) -> str:
        """The message's first line, which states the cause."""
        return self.message.partition("\n")[0]


class Card(Record):
    name: str
    arch: str


@dataclass(frozen=True)
class Wanted:
    """The GPUs that will do. Once a run has met a card, it takes no other model."""

    arch: str | None = None
    name: str | None = None

    def fits(self, card: Card | None) -> bool:
        return card is not None and self.arch in (None, card.arch) and self.name in (None, card.name)

    def __str__(self) -> str:
        return f"{self.name or self.arch or 'NVIDIA'} GPU"


class CompiledKernel(Record):
    name: str
    warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_memory_columns: int = 0
    mma: tuple[str, ...] = ()
    """The matrix instructions in its PTX."""
    operand_races: int = 0
    """Instructions that can overwrite the register operand of a wgmma in flight."""
    features: tuple[Feature, ...] | None = None
    """The kinds of instruction that its machine code has, if that was read: it is at the last timed shape."""
    remarks: tuple[str, ...] = ()
    """Where ptxas says that it made slower code than was written, or ignored a directive."""


class Build(Record):
    """What the compiler said."""

    compiler: str = ""
    kernels: list[CompiledKernel] = []
    knob_space: dict[str, list[JsonValue]] = {}
    notes: list[str] = []
    workspace_bytes: int | None = None
    """The most memory held beyond the inputs and outputs, at any shape, as counted on meta tensors."""
    glue_share: float | None = None
    """The most, at any timed shape, of the bytes moved that torch's own operators move."""
    failure: Failure | None = None
    cache_entries: list[str] = Field([], exclude_if=lambda entries: not entries)
    """The folders of Triton's cache that hold the kernels. They are no part of the evidence."""

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys(remark for kernel in self.kernels for remark in kernel.remarks))


class Timing(Record):
    median_us: float
    spread: float
    """The interquartile range, as a share of the median."""
    calls: int
    method: Method
    wall_us: float | None = None
    """What a direct call takes on the host's clock, with its host code and launches."""

    @classmethod
    def of(cls, samples: list[float], method: Method, wall_us: float | None = None) -> Self:
        low, median, high = quantiles(samples, method="inclusive")
        spread = (high - low) / median
        return cls(median_us=median, spread=spread, calls=len(samples), method=method, wall_us=wall_us)

    @property
    def standard_error(self) -> float:
        """Of the median, as a share of it, if the calls' times are normally distributed."""
        return 0.93 * self.spread / math.sqrt(self.calls)


class ShapeResult(Record):
    shape: str
    knobs: Knobs
    error: float
    tolerance: float
    timing: Timing | None = None
    floor_us: float | None = None
    bound: Literal["memory", "compute"] | None = None
    """Which of the card's ceilings sets the floor."""
    variation: str = Field("", exclude_if=lambda name: not name)


class KernelProfile(Record):
    """One launch under ncu. The shares are percentages of the card's peak."""

    shape: str
    name: str
    duration_us: float
    dram: float | None
    compute: float | None
    tensor_cores: float | None
    issue_slots: float | None
    occupancy: float | None
    waves: float | None
    """The grid, as a multiple of the blocks that the card can hold at once."""
    stalls: dict[str, float]
    """The commonest reasons why warps wait, each as a percentage of all waiting."""
    limiter: str | None = None
    """What keeps more blocks from being resident."""
    bank_conflicts: float | None = None
    """As a percentage of the wavefronts to shared memory."""


class Profile(Record):
    kernels: list[KernelProfile] = []
    problem: str | None = None
    """Why there are no counters, if there are none."""
    glue_share: float | None = None
    """Of the profiled time, what torch's kernels took."""


class Promotion(Record):
    """How a kernel fared in its bid to be the best."""

    failure: Failure | None = None
    incumbents_failure: Failure | None = None
    gain: float | None = None
    """The incumbent's time over its own, in alternating rounds. None if there was no duel."""
    noise: float = 0.0
    unsanitized: str | None = None
    """Why compute-sanitizer gave no verdict, if it was called on and gave none."""

    @property
    def won(self) -> bool:
        return not (self.failure or self.incumbents_failure) and (
            self.gain is None or self.gain > 1 + self.noise
        )


class Evidence(Record):
    source_hash: str
    arch: str
    seed: int
    failure: Failure | None = None
    card: Card | None = None
    """Where the kernel ran. With no card it ran, if at all, under Triton's interpreter."""
    build: Build = Build()
    shapes: list[ShapeResult] = []
    variations: list[str] = []
    """The changes to the inputs' values under which it was right as well."""
    profile: Profile | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.failure is None:
            return "passed"
        return "unverified" if self.failure.kind == "unsupported" else "rejected"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score_us(self) -> float | None:
        """The geometric mean of the timed shapes' medians, for a kernel that passed on a GPU."""
        if self.failure or not self.timings:
            return None
        return geometric_mean(timing.median_us for timing in self.timings.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def floor_share(self) -> float | None:
        shares = [s.floor_us / s.timing.median_us for s in self.shapes if s.timing and s.floor_us]
        return geometric_mean(shares) if shares and not self.failure else None

    @property
    def timings(self) -> dict[str, Timing]:
        return {result.shape: result.timing for result in self.shapes if result.timing}

    @property
    def knobs(self) -> dict[str, Knobs]:
        """The knobs with which each shape was timed."""
        return {result.shape: result.knobs for result in self.shapes if result.timing}


class Trial(Record):
    """One knob setting at one shape, timed briefly for the tuner. It is never a verdict."""

    shape: str
    knobs: Knobs
    median_us: float | None = None
    failure: FailureKind | None = None
    cause: str = ""

    @classmethod
    def failed(cls, shape: str, knobs: Knobs, failure: Failure) -> Self:
        return cls(shape=shape, knobs=knobs, failure=failure.kind, cause=failure.headline)


class Baseline(Record):
    name: str
    timings: dict[str, Timing] = {}
    problem: str | None = None
    """Why it has no times, if it has none."""

    @property
    def score_us(self) -> float | None:
        return geometric_mean(t.median_us for t in self.timings.values()) if self.timings else None
