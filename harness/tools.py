"""Finding NVIDIA's tools, and calling a kernel under one."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from harness.evidence import Record
from harness.jobs import Case, Job
from harness.sandbox import run_child

TIMEOUT = 300.0


class Printed(Record):
    text: str
    status: int

    @property
    def last_words(self) -> str:
        return " ".join(self.text.split())[-300:]


class ToolTrouble(Exception):
    """It is lacking or did not finish, which is held against no kernel."""


@dataclass
class Tool:
    name: str
    setting: str
    options: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def path(self) -> str | None:
        home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        return shutil.which(
            os.environ.get(self.setting) or shutil.which(self.name) or home / "bin" / self.name
        )

    @property
    def remedy(self) -> str:
        return f"put it on PATH, or name it in {self.setting}"

    def run(self, job: Job, cases: list[Case]) -> Printed:
        if (path := self.path) is None:
            raise ToolTrouble(f"{self.name} is not installed; {self.remedy}")
        arguments = [str(Path(path).absolute()), *self.options], self.variables, job, cases
        outcome = run_child("gpu", "under_tool.run", arguments, Printed, TIMEOUT, role="tool")
        if outcome.failure:
            raise ToolTrouble(f"{self.name} failed: {outcome.failure.headline}")
        return outcome.results[0]
