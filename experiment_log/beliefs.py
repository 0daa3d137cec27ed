"""What models may write. Nothing here can hold a time or a verdict."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from harness.evidence import Record

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,47}$")]
Prose = Annotated[str, Field(min_length=1, max_length=4000)]
Gain = Annotated[float, Field(gt=0, le=1000)]
Confidence = Annotated[float, Field(ge=0, le=1)]
Counter = Literal["dram", "tensor_cores", "issue_slots", "occupancy", "launches", "registers", "spill_bytes"]


class Belief(Record):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Insert(Belief):
    op: Literal["insert"] = "insert"
    id: Name
    parent: Name | None = None
    second_parent: Name | None = None
    intent: Prose
    technique: Name | None = None
    predicted_gain: Gain
    counter: Counter | None = None
    difficulty: Literal[1, 2, 3, 4, 5] = 3
    confidence: Confidence


class Update(Belief):
    """What is None stays as it was."""

    op: Literal["update"] = "update"
    id: Name
    intent: Prose | None = None
    predicted_gain: Gain | None = None
    confidence: Confidence | None = None


class Prune(Belief):
    op: Literal["prune"] = "prune"
    id: Name
    reason: str = Field(max_length=4000)


Edit = Annotated[Insert | Update | Prune, Field(discriminator="op")]


class Plan(Belief):
    look_up: list[str] = []
    """Questions for the corpus, from a model that is held to JSON and so cannot write LOOKUP lines."""
    lesson: str = Field("", max_length=4000)
    edits: list[Edit] = Field(max_length=128)


class Finding(Belief):
    look_up: list[str] = []
    cites: list[Prose] = Field([], max_length=10)
    finding: Prose
    followed_idea: bool
    try_again: bool
