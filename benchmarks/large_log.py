"""Appending to, showing and resuming a run of 1,000 candidates, in logs of 10,000 and 100,000.

The run is simulated once, and copied to fill the log, where the copies have no prompts. With --moe every
measurement of the run is replaced by a real one of mxfp4_moe, with its 16 shapes and its tuning trials.
"""

import argparse
import gc
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles

from simulated import Delays, EndlessModel, SlowWorkers
from simulation import drive, new_run
from support import REAL_LOG

from experiment_log.events import Event, Replied, Requested
from experiment_log.log import ExperimentLog, RunHeader
from kernel_search import search
from kernel_search.cli import output, views
from kernel_search.run import Run
from kernel_search.summary import summarise

RUN_SIZE, APPENDS, REPEATS = 1000, 1000, 5
MEMORY = """
import psutil, sys
from experiment_log.log import ExperimentLog
from kernel_search.run import Run
before = psutil.Process().memory_info().rss
run = Run(ExperimentLog(sys.argv[1], read_only=True), sys.argv[2])
print((psutil.Process().memory_info().rss - before) >> 20)
"""


class Underway(Exception):
    """The resumed run has taken its first step."""


class FirstStep:
    at = 0.0

    def say(self, text: str) -> None: ...

    def happened(self, run: Run, event: Event) -> None: ...

    def doing(self, run: Run, walker: int | str, step: str | None) -> None:
        if isinstance(walker, int):
            self.at = self.at or time.perf_counter()
            raise Underway


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="an empty database; by default a new SQLite file")
    parser.add_argument("--moe", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, delays = new_run(Path(folder, "model.db")), Delays()
        drive(model, EndlessModel(delays, 0), SlowWorkers(delays, 0), lanes=4, max_candidates=RUN_SIZE - 1)
        history = [event for _, event in model.log.events(model.id)]
        bare = [e.model_copy(update={"prompt": ""}) if isinstance(e, Requested) else e for e in history]
        history = with_real_measurements(history) if options.moe else history

        log = ExperimentLog(location := options.log or str(Path(folder, "log.db")), create=True)

        def add(events: list[Event]) -> str:
            header = RunHeader(**model.header.model_dump(exclude={"id", "created_at"}))
            log.add_run(header, map(model.source, model.candidates.values()), events)
            return header.id

        whole = add(history)
        for size in (10_000, 100_000):
            while len(log.run_ids()) * RUN_SIZE < size:
                add(bare)
            print(f"{size:,} candidates: {apart(measure, location, whole)}", flush=True)
        parts = [add(history[: len(history) * quarters // 4]) for quarters in (1, 2, 4)]
        print("A quarter, a half and all of the run:", [memory(location, part) for part in parts], "MiB")


def with_real_measurements(history: list[Event]) -> list[Event]:
    real = Run(ExperimentLog(REAL_LOG, read_only=True)).best
    assert real
    trials = {"trials": real.trials}
    swaps = {
        "checked": {"evidence": real.checks["tuned"]},
        "swept": trials,
        "profiled": {"profile": real.profile},
    }
    return [e.model_copy(update=swaps[e.kind]) if e.kind in swaps else e for e in history]


def apart(function: Callable[..., str], *arguments: str) -> str:
    """In a new process, so that what this one holds is no part of what is timed."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(location: str, run_id: str) -> str:
    def show() -> None:
        summary = summarise(Run(ExperimentLog(location, read_only=True), run_id))
        assert list(views.summary(summary)) and output.to_json(summary)

    def resume() -> float:
        gc.collect()  # The runs that were loaded before are no part of this one's start.
        began, first_step = time.perf_counter(), FirstStep()
        run = Run(ExperimentLog(location), run_id)
        with suppress(Underway):
            settings = run.settings.model_copy(update={"model": "agent", "max_candidates": 10**6})
            search.resume(run, settings, first_step)
        assert first_step.at
        return first_step.at - began

    log = ExperimentLog(location)
    busy = log.run_ids()[0]
    events = (Replied(request=str(time.time_ns()), model="agent", text="x" * 10_000) for _ in range(APPENDS))
    cuts = quantiles((1e3 * seconds(lambda e=event: log.append(busy, e, stint=1)) for event in events), n=100)
    appends = f"append {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms"
    showing = median(seconds(show) for _ in range(REPEATS))
    resuming = median(resume() for _ in range(REPEATS))
    return f"{appends}; show {showing:.2f} s; resume {resuming:.2f} s"


def memory(location: str, run_id: str) -> int:
    return int(subprocess.check_output([sys.executable, "-c", MEMORY, location, run_id]))


def seconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
