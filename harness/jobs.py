"""What the harness asks of a child process."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.architectures import Architecture
from harness.evidence import Build, Card, Evidence, Failure, Knobs, Method, Record, ShapeResult
from harness.target import Outline, Target

DEFAULT_TIMEOUT = 120.0
REDRAWN = "redrawn"
"""The variation that changes only the seed, for targets that allow no other."""


def source_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Case(Record):
    """One call of a kernel."""

    shape: str
    knobs: Knobs = {}
    variation: str = ""
    timed: bool = False
    disassemble: bool = False
    """Whether to read its kernels' machine code, which takes half a second for each."""

    def __str__(self) -> str:
        knobs = ", ".join(f"{name}={value}" for name, value in self.knobs.items())
        place = f"{self.shape} with {knobs}" if knobs else self.shape
        return f"{place}, on {self.variation} inputs" if self.variation else place


class Job(Record):
    """A kernel and all that is needed to judge it, on any machine."""

    target: Target
    outline: Outline
    source: str
    arch: Architecture
    seed: int
    timeout: float = DEFAULT_TIMEOUT
    """Seconds allowed for each step, such as importing the kernel or calling it at one shape."""
    thorough: bool = False
    """Whether to try every hidden shape."""

    def check_cases(self, tuned: dict[str, Knobs]) -> list[Case]:
        """Every small shape, and a hidden one that the seed picks, with every setting in use."""
        settings = list({repr(knobs): knobs for knobs in tuned.values()}.values()) or [{}]
        shapes = self.outline.check_shapes + self.hidden_shapes
        return [Case(shape=shape, knobs=knobs) for shape in shapes for knobs in settings]

    @property
    def hidden_shapes(self) -> list[str]:
        pool = self.outline.hidden_shapes
        return pool if self.thorough or not pool else [pool[self.seed % len(pool)]]

    def varied_cases(self, cases: list[Case]) -> list[Case]:
        """Every variation, dealt out among these cases. Each case comes first, and sets the standard."""
        variations, count = self.outline.variations or [REDRAWN], len(cases)
        dealt = [(case, variations[(index - self.seed) % count :: count]) for index, case in enumerate(cases)]
        return [
            Case(shape=case.shape, knobs=case.knobs, variation=variation) if variation else case
            for case, share in dealt
            for variation in ["", *share]
        ]

    def timed_cases(self, tuned: dict[str, Knobs]) -> list[Case]:
        return [Case(shape=shape, knobs=tuned.get(shape, {}), timed=True) for shape in self.outline.shapes]

    def cases(self, tuned: dict[str, Knobs]) -> list[Case]:
        *others, last = self.check_cases(tuned) + self.timed_cases(tuned)
        return [*others, last.model_copy(update={"disassemble": True})]

    def evidence(
        self,
        build: Build,
        failure: Failure | None,
        shapes: list[ShapeResult] | None = None,
        card: Card | None = None,
    ) -> Evidence:
        return Evidence(
            source_hash=source_hash(self.source),
            arch=self.arch.name,
            seed=self.seed,
            failure=failure,
            card=card,
            build=build.model_copy(update={"failure": None, "cache_entries": []}),
            shapes=[result for result in shapes or [] if not result.variation],
            variations=list(dict.fromkeys(result.variation for result in shapes or [] if result.variation)),
        )


class Tray(Record):
    """GPU memory that the referee lends, for the kernel's process to leave its outputs in."""

    handle: str
    size: int
    cases: int
    """How many of the cases it is meant for. The rest are left to another process."""


class Calls(Record):
    """Calls for one process to make, and for another to check against the reference."""

    job: Job
    cases: list[Case]
    outputs: Path
    on_gpu: bool
    tray: Tray | None = None

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"


class Called(Record):
    """What the kernel's process says of one case. An untimed one has nothing to say."""

    samples: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = []
    method: Method = "cuda_events"
    wall_us: float | None = None
