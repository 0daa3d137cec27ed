"""A target file, loaded: its shapes, inputs, reference and measure of error."""

import copy
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy
import torch
from pydantic import BaseModel, Field, ValidationError

from harness.child.blame import TARGET_FILE, Rejection, describe, is_out_of_memory, load_module
from harness.child.compare import as_outputs, row_error
from harness.child.layout import like
from harness.child.shapes import Shape, hidden_shapes, labelled
from harness.child.variations import STANDARD, Variation
from harness.child.variations import Inputs as Inputs
from harness.errors import InputError, MachineError, explain
from harness.jobs import Case
from harness.target import Target

TIMING_SEED = 0
"""Times can depend on values, as on the routing of tokens. One seed keeps kernels comparable."""


class Definition(BaseModel):
    """The names that a target file may define."""

    SHAPES: list[Shape] = Field(min_length=1)
    make_inputs: Callable[..., Any]
    reference: Callable[..., Any]
    CHECK_SHAPES: list[Shape] = []
    FIXED_SIZES: tuple[str, ...] = ()
    CONSTANTS: tuple[str, ...] = ()
    VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
    UNVARIED: tuple[str, ...] = ()
    VARIATIONS: dict[str, Variation] = {}
    LIBRARY_CALLS: tuple[str, ...] = ()
    BASELINES: dict[str, Callable[[], Callable[..., Any]]] = {}
    TOLERANCE: float | None = Field(None, ge=0, allow_inf_nan=False)
    REQUIRE_GRAPH: bool = False
    PREPARED_LIMIT: float | None = Field(None, gt=0)
    compare: Callable[[torch.Tensor, torch.Tensor], float] = row_error
    least_work: Callable[..., tuple[int, int]] | None = None


class Operation:
    def __init__(self, target: Target, device: str) -> None:
        self.name, self.device = target.name, device
        torch.backends.cudnn.allow_tf32 = False
        with self.blame("importing it"):
            names = vars(load_module(target.source, TARGET_FILE))
        try:
            self.definition = found = Definition.model_validate(names)
        except ValidationError as error:
            raise InputError(f"target {self.name} is broken: {explain(error)}") from error
        if strays := [name for name in found.VIEWS if name not in found.CONSTANTS]:
            problem = f"VIEWS names {strays[0]!r}, which is not among CONSTANTS"
            raise InputError(f"target {self.name} is broken: {problem}")
        self.shapes, self.check_shapes = labelled(found.SHAPES), labelled(found.CHECK_SHAPES)
        known = found.SHAPES + found.CHECK_SHAPES
        self.hidden_shapes = labelled(hidden_shapes(found.CHECK_SHAPES, known, found.FIXED_SIZES))
        self.variations = STANDARD | found.VARIATIONS

    def on(self, device: str) -> Self:
        moved = copy.copy(self)
        moved.device = device
        return moved

    def inputs(self, shape: str, seed: int) -> Inputs:
        """The same seed gives the same inputs in any process on this device."""
        reseed(seed)
        with self.blame(f"make_inputs({shape})"), torch.device(self.device), _repeatable():
            inputs = self.definition.make_inputs(
                **(self.shapes | self.check_shapes | self.hidden_shapes)[shape]
            )
            if not isinstance(inputs, dict):
                raise TypeError(f"it must return a dict of named inputs, not a {type(inputs).__name__}")
            for option in ("CONSTANTS", "UNVARIED"):
                if missing := [name for name in getattr(self.definition, option) if name not in inputs]:
                    raise ValueError(f"it does not return {missing[0]!r}, which {option} names")
        return inputs

    def draw(self, case: Case, seed: int) -> Inputs:
        """The inputs of a case. Each variation has a seed of its own, so no two calls share their values."""
        if not case.variation:
            return self.inputs(case.shape, seed)
        inputs = self.inputs(case.shape, derived_seed(seed, case.variation))
        return inputs | self.replacements(inputs, case.variation)

    def replacements(self, inputs: Inputs, variation: str) -> Inputs:
        vary: Variation = self.variations.get(variation, lambda _: {})
        with self.blame(f"the variation {variation}"), torch.device(self.device), _repeatable():
            if variation in self.definition.VARIATIONS:
                return dict(vary(inputs))
            return {name: like(inputs[name], x) for name, x in vary(self.variable(inputs)).items()}

    def variable(self, inputs: Inputs) -> Inputs:
        return {name: value for name, value in inputs.items() if name not in self.definition.UNVARIED}

    def timing_values(self, shape: str, seed: int = TIMING_SEED) -> Inputs:
        """The inputs, other than constants, on which every kernel is timed."""
        inputs = self.inputs(shape, seed)
        return {name: value for name, value in inputs.items() if name not in self.definition.CONSTANTS}

    def timing_inputs(self, shape: str, seed: int) -> Inputs:
        """Those values, with the constants that `seed` gives."""
        return self.inputs(shape, seed) | self.timing_values(shape)

    def expected(self, inputs: Inputs) -> list[torch.Tensor]:
        with self.blame("reference"), torch.device(self.device), torch.no_grad():
            return as_outputs(self.definition.reference(**inputs))

    def least_work(self, inputs: Inputs) -> tuple[int, int] | None:
        if self.definition.least_work is None:
            return None
        with self.blame("least_work"):
            moved, operations = self.definition.least_work(**inputs)
            return int(moved), int(operations)

    @contextmanager
    def blame(self, doing: str) -> Iterator[None]:
        """What is raised inside is the target's fault, unless memory ran out."""
        try:
            yield
        except Rejection:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise MachineError(f"out of memory in the target's {doing}") from error
            cause, *rest = describe(error).splitlines()
            place = f" ({rest[-1]})" if rest and rest[-1].startswith(TARGET_FILE) else ""
            raise InputError(f"target {self.name} is broken: {doing} failed: {cause}{place}") from error


@contextmanager
def _repeatable() -> Iterator[None]:
    """On a GPU, a seed alone does not fix what `cumsum` gives, nor therefore what `multinomial` draws."""
    # The public switch imports torch's compiler, which takes seconds.
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=True)


def reseed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def derived_seed(seed: int, purpose: object) -> int:
    return zlib.crc32(f"{seed} {purpose}".encode())
