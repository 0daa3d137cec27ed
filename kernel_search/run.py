"""A run: its events, folded into the state that the search acts on."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Literal

from experiment_log import events
from experiment_log.lessons import Lessons
from experiment_log.log import ExperimentLog
from experiment_log.settings import Settings
from harness.errors import InputError
from harness.evidence import Baseline, Card, Wanted
from kernel_search.candidate import Candidate
from kernel_search.models.spending import Spending
from kernel_search.world_model.tree import IdeaTree

Status = Literal["running", "waiting", "finished"]
MANY_OBJECTS = 100_000


class Run:
    """Nothing changes here except by reading the log: `record` appends, then reads the event back."""

    def __init__(self, log: ExperimentLog, run_id: str | None = None) -> None:
        self.log, self.header = log, log.run(run_id)
        self.id = self.header.id
        self.sequence = 0
        self.listener: Callable[[events.Event], None] | None = None
        self.created: events.Created | None = None
        self.starts: list[events.Started] = []
        self.stopped: events.Stopped | None = None
        self.card: Card | None = None
        """The card on which this run's times are measured, once it has met one."""
        self.minutes = 0.0
        self.recalled = Lessons()
        self.spending = Spending()
        self.baselines: dict[str, Baseline] = {}
        self.requests: dict[str, events.Requested] = {}
        self.replies: dict[str, events.Replied] = {}
        self.plans: list[events.Planned] = []
        self.just_planned = False
        """Whether the planner has been asked for fresh ideas since the last start and the last review."""
        self.tree = IdeaTree()
        self.selections: dict[str, events.Selected] = {}
        self.lanes: dict[int, str] = {}
        self.candidates: dict[str, Candidate] = {}
        self.best: Candidate | None = None
        self.commissioned: set[str] = set()
        """The topics of the coder's requests, each of which is for one candidate."""
        self._asked: dict[str, list[events.Requested]] = defaultdict(list)
        self._source = cache(log.source)
        self._champions: list[Candidate] = []
        self._stint: int | None = None
        self._attempts: dict[str | None, list[Candidate]] = defaultdict(list)
        self._minutes_before = 0.0
        with _collector_paused():
            self._fold(log.events(self.id, sweeps=False))

    @classmethod
    def holding(cls, log: ExperimentLog, item_id: str) -> "Run":
        """The run of a candidate or a request, whose ids begin with their run's."""
        run_id, _, number = item_id.partition("-")
        if not (run_id and number):
            raise InputError(f"{item_id!r} is not an id: `pending` and `show` list them in full")
        return cls(log, run_id)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other drivers off. One that gets past a lost claim ends ours, as the log then refuses us."""
        with self.log.claim(self.id) as held:
            self.refresh()
            if not held:
                who = "".join(f" by process {s.driver.pid} on {s.driver.host}" for s in self.starts[-1:])
                raise InputError(f"run {self.id} is being driven{who}")
            yield

    def record(self, event: events.Event) -> None:
        if isinstance(event, events.Started):
            self._stint = event.stint
        # A reply has been paid for, and is good whoever drives.
        self.log.append(self.id, event, None if isinstance(event, events.Replied) else self._stint)
        self.refresh()

    def refresh(self) -> None:
        self._fold(self.log.events(self.id, after=self.sequence))

    def _fold(self, numbered: list[tuple[int, events.Event]]) -> None:
        for sequence, event in numbered:
            self.sequence = sequence
            self._apply(event)
            if self.listener:
                self.listener(event)

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Created():
                self.created = event
            case events.CardFound():
                self.card = event.card
            case events.Started():
                self.starts.append(event)
                self.card = self.card or event.card
                self.stopped, self.just_planned, self._minutes_before = None, False, self.minutes
            case events.Stopped():
                self.stopped = event
            case events.Recalled():
                self.recalled = event.lessons
            case events.BaselineTimed():
                self.baselines[event.baseline.name] = event.baseline
            case events.Requested():
                self.requests[event.id] = event
                self._asked[event.topic].append(event)
                if event.role == "coder":
                    self.commissioned.add(event.topic)
            case events.Sent() | events.Unanswered():
                self.spending.apply(event)
            case events.Replied():
                self.spending.apply(event)
                self.replies[event.request] = event
                return  # It may have come days after the driver stopped, so it is no running time.
            case events.Planned():
                self.plans.append(event)
                self.just_planned = event.reviewed is None
                self.tree.apply(event.edits)
                self.lanes = {lane: idea for lane, idea in self.lanes.items() if idea != event.reviewed}
            case events.Selected():
                self.selections[event.idea], self.lanes[event.lane] = event, event.idea
                self.tree.mark(event.idea, "active")
            case events.Closed():
                self.tree.mark(event.idea, "closed", event.reason)
            case events.Proposed():
                parts = [self.candidates[part] for part in event.parts]
                new = Candidate(event, partial(self.log.sweeps, self.id, event.candidate), parts)
                self.candidates[new.id] = new
                if not parts:
                    self._attempts[event.idea].append(new)
            case events.Checked() | events.Swept() | events.Profiled() | events.Judged():
                self.candidates[event.candidate].apply(event)
                if not self.promotes:
                    self._crown(
                        fastest(
                            c for c in (self.best, self.candidates[event.candidate]) if c and not c.disputed
                        )
                    )
            case events.Challenged(promotion=promotion):
                challenger, incumbent = (
                    self.candidates[event.candidate],
                    self.candidates.get(event.incumbent or ""),
                )
                challenger.challenges[event.incumbent] = promotion
                challenger.fail(promotion.failure)
                if incumbent:
                    incumbent.fail(promotion.incumbents_failure)
                # If another lane's kernel has taken the incumbent's place meanwhile, that one stays ahead.
                if promotion.won and incumbent is not self.best:
                    self._champions.insert(0, challenger)
                self._crown(challenger if promotion.won and incumbent is self.best else None)
            case events.Replayed():
                self.candidates[event.candidate].apply(event)
                self._crown(
                    None if self.promotes else fastest(c for c in self.candidates.values() if not c.disputed)
                )
                return  # Nor is this running time.
        if self.starts:
            self.minutes = self._minutes_before + (event.at - self.starts[-1].at) / timedelta(minutes=1)

    def _crown(self, candidate: Candidate | None) -> None:
        """The best is the latest champion that still stands."""
        self._champions += [candidate] if candidate and candidate is not self.best else []
        self.best = next((c for c in reversed(self._champions) if c.score_us and not c.disputed), None)

    def propose(
        self,
        name: str,
        source: str,
        idea: str | None = None,
        parent: str | None = None,
        request: str | None = None,
        parts: Iterable[str] = (),
    ) -> None:
        self.record(
            events.Proposed(
                candidate=candidate_id(self.id, len(self.candidates) + 1),
                name=name,
                source_hash=self.log.add_source(source),
                idea=idea,
                parent=parent,
                request=request,
                parts=list(parts),
            )
        )

    def candidate_or_best(self, wanted: str | None) -> Candidate:
        if found := self.candidates.get(wanted) if wanted else self.best:
            return found
        lacking = f"no candidate {wanted}" if wanted else "no timed kernel: name a --candidate"
        raise InputError(f"run {self.id} has {lacking}")

    def source(self, candidate: Candidate) -> str:
        return self._source(candidate.origin.source_hash)

    def attempts(self, idea: str | None) -> list[Candidate]:
        """The candidates written for an idea; for None, the starting kernels."""
        return list(self._attempts.get(idea, ()))

    def lineage(self, last: str) -> list[Candidate]:
        """A candidate's ancestors, oldest first, and then itself."""
        line = [self.candidates[last]]
        while parent := line[-1].origin.parent:
            line.append(self.candidates[parent])
        return line[::-1]

    def baseline_us(self, shape: str) -> float | None:
        """The faster baseline's time there."""
        return min(
            (b.timings[shape].median_us for b in self.baselines.values() if shape in b.timings), default=None
        )

    def asked(self, topic: str) -> list[events.Requested]:
        return list(self._asked.get(topic, ()))

    @property
    def written(self) -> list[Candidate]:
        """All but the mixes, which no model is shown or starts from."""
        return [candidate for candidate in self.candidates.values() if not candidate.parts]

    @property
    def best_written(self) -> Candidate | None:
        if self.best and self.best.parts:
            return fastest(candidate for candidate in self.written if not candidate.disputed)
        return self.best

    @property
    def settings(self) -> Settings:
        if (latest := self.starts[-1] if self.starts else self.created) is None:
            raise InputError(f"run {self.id} ended before it began: start another")
        return latest.settings

    @property
    def promotes(self) -> bool:
        return bool(self.starts) and self.starts[-1].promotes

    @property
    def measures(self) -> bool:
        """Whether its kernels go on to a GPU, here or after a resume."""
        return self.card is not None or self.settings.wait_for_gpu

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.header.arch, self.card.name if self.card else None)

    @property
    def status(self) -> Status:
        if self.log.is_claimed(self.id):
            return "running"
        self.refresh()  # Its driver may have stopped since the last look.
        return self.stopped.status if self.stopped else "waiting"

    @property
    def pending(self) -> list[events.Requested]:
        return [request for request in self.requests.values() if request.id not in self.replies]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes millions of objects and no garbage. Looking for some would take most of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()  # These two move them to the oldest generation, where they would end up, unexamined.
            gc.unfreeze()
        if was_on:
            gc.enable()


def candidate_id(run_id: str, number: int) -> str:
    return f"{run_id}-c{number}"


def fastest(candidates: Iterable[Candidate]) -> Candidate | None:
    timed = [(score, candidate) for candidate in candidates if (score := candidate.score_us)]
    return min(timed, key=lambda pair: pair[0])[1] if timed else None
