"""Running a batch. Running it again under the same name goes on from the log."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiment_log.connection import LogFault
from experiment_log.log import ExperimentLog
from experiment_log.settings import Settings
from harness.errors import InputError, MachineError
from harness.evidence import Card
from harness.jobs import source_hash
from harness.survey import choose_architecture
from harness.target import locate_target, read_target
from kernel_search.batch.budget import Budget
from kernel_search.batch.listing import Listing, read_listing
from kernel_search.batch.scores import Row, Scores, row_of, total
from kernel_search.blocking import block_on
from kernel_search.config import load_settings
from kernel_search.models.providers import settle_models
from kernel_search.run import Run
from kernel_search.search import Progress, Workshop, check_fit, existing, open_workshop


@dataclass
class Entry:
    target: str
    run: Run | None = None
    problem: str | None = None


def run_batch(
    file: Path,
    log: str | Path,
    progress: Progress,
    *,
    name: str | None = None,
    config: str | None = None,
    arch: str | None = None,
    ray: str | None = None,
    at_once: int = 4,
    overrides: dict[str, Any],
) -> Scores:
    """Settings come from the batch's first start, `config`, the file and `overrides`, in that order."""
    listing, name = read_listing(file), name or file.stem
    first = _first_run(log, name)
    before = first.created.settings if first and first.created else None
    given = listing.settings | {key: value for key, value in overrides.items() if value is not None}
    settings = settle_models(load_settings(config, before, **given), before)
    with open_workshop(settings, progress, ray) as workshop:
        if first and arch is None:
            arch, card = first.header.arch, block_on(workshop.workers.find_card(first.wanted))
        else:
            card = workshop.find_card(arch)
        opened = ExperimentLog(log, create=True)
        with opened.claim(f"batch-{source_hash(name)[:8]}") as held:
            if not held:
                raise InputError(f"the batch {name} is being driven by another process")
            batch = Batch(name, opened, workshop, settings, card, choose_architecture(arch, card).name)
            return batch.run(listing, at_once)


def _first_run(log: str | Path, batch: str) -> Run | None:
    earlier = existing(log)
    return Run(earlier, ids[-1]) if earlier and (ids := earlier.run_ids(batch=batch)) else None


class Batch:
    def __init__(
        self,
        name: str,
        log: ExperimentLog,
        workshop: Workshop,
        settings: Settings,
        card: Card | None,
        arch: str,
    ) -> None:
        self.name, self.log, self.workshop = name, log, workshop
        self.settings, self.card, self.arch = settings, card, arch
        self.runs = [Run(log, run_id) for run_id in log.run_ids(batch=name)]

    def run(self, listing: Listing, at_once: int) -> Scores:
        """Every target is tried out before any is searched, so that a bad one is heard of at once."""
        entered = (self._enter(target, listing.folder) for target in listing.targets)
        entries = list({entry.run or entry.target: entry for entry in entered}.values())
        interrupted = False
        try:
            block_on(self._drive_all([entry for entry in entries if entry.run], at_once))
        except KeyboardInterrupt:
            interrupted = True
        rows = (
            row_of(e.run, e.problem) if e.run else Row(target=e.target, problem=e.problem) for e in entries
        )
        return total(self.name, rows, interrupted)

    def _enter(self, target: str, folder: Path) -> Entry:
        try:
            path = locate_target(target, folder)
            loaded = read_target(path, self.settings.timeout)
            same = loaded, self.arch
            run = next((run for run in self.runs if (run.header.target, run.header.arch) == same), None)
            if run is None:
                draft = self.workshop.draft(
                    loaded, path, self.log, self.settings, self.card, self.arch, batch=self.name
                )
                self.runs.append(run := draft.add_to(self.log))
            check_fit(run, self.settings)
        except LogFault:
            raise
        except (InputError, MachineError) as error:
            self.workshop.progress.say(f"{target} is left out: {error}")
            return Entry(target, problem=str(error))
        return Entry(target, run)

    async def _drive_all(self, entries: list[Entry], at_once: int) -> None:
        budget, queue = Budget(self.settings, self.runs, len(entries), at_once), iter(entries)

        async def take_turns() -> None:
            for entry in queue:
                await self._drive(entry, budget)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(take_turns())
        except* LogFault as faults:
            raise faults.exceptions[0] from None

    async def _drive(self, entry: Entry, budget: Budget) -> None:
        run = entry.run
        assert run
        settings = budget.share(run)
        try:
            with run.claimed():
                await self.workshop.advance(run, settings, self.card if run.wanted.fits(self.card) else None)
        except InputError as error:
            entry.problem = str(error)
        finally:
            budget.settle(run)
