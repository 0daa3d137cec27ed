"""The commands that search and check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from kernel_search import DEFAULT_LOG
from kernel_search.cli.common import BAD_INPUT, INTERRUPTED, VERDICTS, WAITING, open_run, plain_errors
from kernel_search.cli.options import (
    Arch,
    Config,
    Json,
    Log,
    MaxCandidates,
    MaxDollars,
    MaxMinutes,
    Model,
    Ray,
    RunId,
    Target,
    WaitForGpu,
)
from kernel_search.termination import sigterm_interrupts

if TYPE_CHECKING:
    from kernel_search.run import Run


def run(
    target: Target,
    model: Model = None,
    config: Config = None,
    kernels: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="KERNEL.py", help="Start from this kernel, not the shipped ones."),
    ] = None,
    arch: Arch = None,
    strategy: Annotated[
        str | None, typer.Option(help="tree, or chain: a coder and a judge with no planner.")
    ] = None,
    memory: Annotated[
        bool | None, typer.Option("--memory/--no-memory", help="Use the log's earlier runs.")
    ] = None,
    max_candidates: MaxCandidates = None,
    max_minutes: MaxMinutes = None,
    max_dollars: MaxDollars = None,
    wait_for_gpu: WaitForGpu = None,
    ray: Ray = None,
    log: Log = DEFAULT_LOG,
    json: Json = False,
) -> None:
    """Search for a faster kernel."""
    from kernel_search import search
    from kernel_search.cli.progress import Display
    from kernel_search.config import load_settings

    with plain_errors(json):
        limits = {"max_candidates": max_candidates, "max_minutes": max_minutes, "max_dollars": max_dollars}
        settings = load_settings(
            config, None, model=model, strategy=strategy, memory=memory, wait_for_gpu=wait_for_gpu, **limits
        )
        with sigterm_interrupts(), Display() as display:
            started = search.start(target, log, settings, display, kernels or (), arch, ray)
        _conclude(started, json)


def resume(
    run_id: RunId = None,
    model: Model = None,
    config: Config = None,
    max_candidates: MaxCandidates = None,
    max_minutes: MaxMinutes = None,
    max_dollars: MaxDollars = None,
    wait_for_gpu: WaitForGpu = None,
    ray: Ray = None,
    log: Log = DEFAULT_LOG,
    json: Json = False,
) -> None:
    """Go on from the log, here or on another machine. Limits can be raised."""
    from kernel_search import search
    from kernel_search.cli.progress import Display
    from kernel_search.config import load_settings

    with plain_errors(json):
        opened = open_run(log, run_id, read_only=False)
        limits = {"max_candidates": max_candidates, "max_minutes": max_minutes, "max_dollars": max_dollars}
        settings = load_settings(config, opened.settings, model=model, wait_for_gpu=wait_for_gpu, **limits)
        with sigterm_interrupts(), Display() as display:
            search.resume(opened, settings, display, ray)
        _conclude(opened, json)


def batch(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Targets, one to a line or as YAML.")],
    name: Annotated[
        str | None, typer.Option(help="By default the file's. A batch of this name in the log is continued.")
    ] = None,
    model: Model = None,
    config: Config = None,
    arch: Arch = None,
    at_once: Annotated[int, typer.Option(min=1, max=64, help="How many targets to search at a time.")] = 4,
    max_candidates: Annotated[int | None, typer.Option(help="For each target.")] = None,
    max_minutes: Annotated[float | None, typer.Option(help="For all targets, counted from now.")] = None,
    max_dollars: Annotated[
        float | None, typer.Option(help="For all targets, added up over restarts.")
    ] = None,
    wait_for_gpu: WaitForGpu = None,
    ray: Ray = None,
    log: Log = DEFAULT_LOG,
    json: Json = False,
) -> None:
    """Search many targets over one pool of workers, under one budget."""
    from kernel_search.batch.driver import run_batch
    from kernel_search.cli import output, views
    from kernel_search.cli.progress import Display

    limits = {"max_candidates": max_candidates, "max_minutes": max_minutes, "max_dollars": max_dollars}
    with plain_errors(json), sigterm_interrupts(), Display(several_runs=True) as display:
        scores = run_batch(
            file,
            log,
            display,
            name=name,
            config=config,
            arch=arch,
            ray=ray,
            at_once=at_once,
            overrides={"model": model, "wait_for_gpu": wait_for_gpu, **limits},
        )
    output.emit(scores, views.batch(scores), json)
    statuses = [
        BAD_INPUT
        if row.problem
        else VERDICTS[row.verdict]
        if row.verdict and row.status == "finished"
        else WAITING
        for row in scores.targets
    ]
    raise typer.Exit(INTERRUPTED if scores.interrupted else max(statuses))


def check(
    kernel: Annotated[
        Path, typer.Argument(metavar="KERNEL.py", help="A kernel, or an answer in the task's format.")
    ],
    target: Target,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each step of the kernel.")] = 120,
    arch: Arch = None,
    profile: Annotated[bool, typer.Option(help="On a GPU, also read counters with ncu.")] = True,
    json: Json = False,
) -> None:
    """One kernel's evidence, at its default knobs."""
    from harness.check import check as check_kernel
    from harness.formats import read_kernel
    from harness.target import locate_target, read_target
    from kernel_search.cli import output, views

    with plain_errors(json):
        loaded = read_target(locate_target(target), timeout)
        source = read_kernel(kernel, loaded)
        evidence = check_kernel(loaded, source, arch=arch, timeout=timeout, with_profile=profile)
    output.emit(evidence, views.evidence(evidence, loaded.name), json)
    raise typer.Exit(VERDICTS[evidence.verdict])


def replay(
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE")], log: Log = DEFAULT_LOG, json: Json = False
) -> None:
    """Check a logged kernel again on this machine, compare, and add the result to the log."""
    from kernel_search.cli import output, views
    from kernel_search.replay import replay as replay_candidate

    with plain_errors(json):
        opened = open_run(log, None, candidate, read_only=False)
        comparison = replay_candidate(opened, candidate)
    output.emit(comparison, views.replay(comparison, opened.header.target.name), json)
    raise typer.Exit(VERDICTS[comparison.verdict])


def targets(json: Json = False) -> None:
    """The built-in targets."""
    from harness.target import BUILT_IN, built_in_names, read_target
    from kernel_search.cli import output

    found = [read_target(BUILT_IN / name / "target.py") for name in built_in_names()]
    rows = [{"name": target.name, "description": target.description} for target in found]
    output.emit(rows, [f"{target.name}  {target.description}" for target in found], json)


def _conclude(ended: "Run", json: bool) -> NoReturn:
    from kernel_search.cli import output, views
    from kernel_search.summary import summarise

    summary = summarise(ended)
    output.emit(summary, views.summary(summary), json)
    if ended.stopped and ended.stopped.interrupted:
        raise typer.Exit(INTERRUPTED)
    raise typer.Exit(VERDICTS[summary.verdict] if summary.status == "finished" else WAITING)
