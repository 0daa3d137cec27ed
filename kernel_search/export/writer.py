"""From a run to the files of an export."""

from pathlib import Path
from typing import get_args

from experiment_log.log import ExperimentLog
from harness.errors import InputError
from harness.evidence import Record
from harness.formats import write_answer
from kernel_search.export import Format, Objective
from kernel_search.export.choice import choose
from kernel_search.export.folder import write_files
from kernel_search.export.package import package_contents, package_name
from kernel_search.export.single_file import single_file
from kernel_search.export.subject import Subject, study
from kernel_search.run import Run


class Exported(Record):
    run: str
    candidate: str
    name: str
    format: Format
    out: Path
    files: list[str]
    package: str | None
    """The name to import, if it is a package."""
    timed: bool
    score_us: float | None
    workspace_bytes: int | None
    notes: list[str]
    """How it was verified, and what its user should know."""


def export_run(
    log: str | Path,
    run_id: str | None,
    out: Path,
    candidate: str | None,
    objective: Objective,
    format: Format,
) -> Exported:
    for name, given, known in (("objective", objective, Objective), ("format", format, Format)):
        if given not in get_args(known):
            raise InputError(f"no {name} {given!r}: choose from {', '.join(get_args(known))}")
    opened, out = ExperimentLog(log, read_only=True), out.expanduser()
    run = (
        Run.holding(opened, candidate)
        if candidate and "-" in candidate and not run_id
        else Run(opened, run_id)
    )
    chosen = choose(run, candidate, objective)
    subject = study(run, chosen)
    files, notes = _contents(subject, format)
    write_files(out, files)
    return Exported(
        run=run.id,
        candidate=chosen.id,
        name=chosen.origin.name,
        format=format,
        out=out,
        files=list(files),
        package=package_name(subject) if format == "package" else None,
        timed=chosen.score_us is not None,
        score_us=chosen.score_us,
        workspace_bytes=chosen.workspace_bytes,
        notes=subject.notes + notes,
    )


def _contents(subject: Subject, format: Format) -> tuple[dict[str, str], list[str]]:
    """The files, and any notes on them."""
    kernel = single_file(subject)
    if format == "package":
        return package_contents(subject, kernel)
    if format == "file":
        return {"kernel.py": kernel}, []
    return dict([write_answer(format, subject.target, kernel)]), []
