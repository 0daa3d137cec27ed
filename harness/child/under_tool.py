"""Task: start this module again under one of NVIDIA's tools, to call a kernel at each case."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.child.kernel import Kernel
from harness.child.operation import Operation
from harness.jobs import Case, Job
from harness.protocol import TASK_FILE
from harness.tools import Printed


def run(command: list[str], variables: dict[str, str], job: Job, cases: list[Case]) -> Iterator[Printed]:
    Path(TASK_FILE).write_bytes(pickle.dumps((job, cases)))
    finished = subprocess.run(
        [*command, sys.executable, "-P", "-m", __name__],
        env=os.environ | {"LC_ALL": "C"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    yield Printed(text=finished.stdout.decode(errors="replace"), status=finished.returncode)


def _call_each(job: Job, cases: list[Case]) -> None:
    operation = Operation(job.target, "cuda")
    kernel = Kernel(job.source, operation)
    prepared_for = None
    for case in cases:
        # Under a tool, torch's many small launches take far longer than the kernel's.
        if prepared_for != (wanted := (case.shape, kernel.prepare_knobs(case.knobs))):
            prepared_for, inputs = wanted, operation.timing_inputs(case.shape, job.seed)
            state = kernel.prepare(inputs, case.knobs)
        call = kernel.bind(state, case.knobs)
        call(inputs)
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call(inputs)
            torch.cuda._sleep(1)
            torch.cuda.synchronize()


if __name__ == "__main__":
    _call_each(*pickle.loads(Path(TASK_FILE).read_bytes()))
