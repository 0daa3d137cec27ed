"""What the graph's nodes work with."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import TypedDict

from harness.architectures import find_architecture
from harness.evidence import Card
from harness.jobs import Job
from kernel_search.candidate import Candidate
from kernel_search.knowledge import Knowledge
from kernel_search.models.staff import Staff
from kernel_search.run import Run
from kernel_search.workers.pool import Workers


class Position(TypedDict):
    """The graph's whole state: which lane this is, or which lone candidate. The rest is in the log."""

    walker: int | str


@dataclass
class Search:
    run: Run
    staff: Staff
    knowledge: Knowledge
    workers: Workers
    card: Card | None
    """The workers' GPU, if they have one that the run can use."""
    bidders: set[str] = field(default_factory=set)
    """The candidates that are waiting their turn to challenge the best."""
    bidding: asyncio.Lock = field(default_factory=asyncio.Lock)

    def job(self, candidate: Candidate) -> Job:
        """With a seed that no model can have seen."""
        header = self.run.header
        return Job(
            target=header.target,
            outline=header.outline,
            source=self.run.source(candidate),
            arch=find_architecture(header.arch),
            seed=secrets.randbits(31),
            timeout=self.run.settings.timeout,
        )

    def idea(self, walker: int | str) -> str | None:
        return self.run.lanes.get(walker) if isinstance(walker, int) else None

    def candidate(self, walker: int | str) -> Candidate:
        """The lone candidate, or the lane's latest attempt."""
        if isinstance(walker, str):
            return self.run.candidates[walker]
        return self.run.attempts(self.run.lanes[walker])[-1]
