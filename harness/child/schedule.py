"""How many timed calls a kernel gets, and at how many places in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.child.timing import CALLS
from harness.evidence import Timing

BRIEF_US, MOVABLE_BYTES, MOST_HELD_BYTES = 50, 2**26, 2**31
MOST_CALLS, STEADY = 120, 0.01


@dataclass(frozen=True)
class Schedule:
    """Where its tensors lie can add 0.8 us to a call, so a brief one is timed at many places."""

    input_bytes: int
    in_graph: bool
    held_bytes: Callable[[], int]
    """By the places so far. Each keeps its memory, so that the next must lie elsewhere."""

    def moves(self, samples: list[float]) -> bool:
        """Whether the call that follows these is made at a new place."""
        is_brief = min(samples, default=BRIEF_US) < BRIEF_US
        is_small = self.input_bytes <= MOVABLE_BYTES
        return self.in_graph and is_brief and is_small and self.held_bytes() < MOST_HELD_BYTES

    def is_over(self, samples: list[float]) -> bool:
        """It runs past the usual number while new places can steady the median."""
        if len(samples) < CALLS:
            return False
        is_steady = Timing.of(samples, "cuda_graph").standard_error <= STEADY
        return is_steady or len(samples) >= MOST_CALLS or not self.moves(samples)
