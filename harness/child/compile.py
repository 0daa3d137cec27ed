"""Task: run a kernel's host code on meta tensors, compiling each launch instead of making it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton
from triton.runtime.jit import JITFunction

from harness.child import resources
from harness.child.blame import Rejection, blame_kernel, describe
from harness.child.kernel import Kernel
from harness.child.ledger import Ledger
from harness.child.operation import Operation
from harness.child.stand_in import stand_in
from harness.child.workspace import Allocations
from harness.evidence import Build, CompiledKernel
from harness.jobs import Case, Job
from harness.protocol import OUTPUT_FILE

if TYPE_CHECKING:
    from harness.cuda import CudaBinary, CudaLaunch


def builds(job: Job, cases: list[Case]) -> Iterator[str | Build]:
    launches = _Launches()
    with stand_in(job.arch, "cpu"):
        operation = Operation(job.target, "meta")
        yield "import"
        try:
            kernel = Kernel(job.source, operation, launches.cuda)
        except Rejection as rejection:
            yield Build(notes=[_note("It was not compiled ahead of time, and cannot be tuned", rejection)])
            return
    yield Build(knob_space=kernel.knob_space)
    for case in cases:
        yield str(case)
        notes, workspace, glue, launches.disassemble = [], None, None, case.disassemble
        ledger = Ledger(operation.definition.LIBRARY_CALLS)
        try:
            with stand_in(job.arch, "meta"):
                workspace = _call(operation, kernel, case, ledger, launches)
            glue = ledger.glue_share if case.shape in operation.shapes else None
        except Rejection as rejection:
            notes = [_note("Some launches may not have been compiled ahead of time", rejection)]
        yield launches.take().model_copy(
            update={"notes": notes, "workspace_bytes": workspace, "glue_share": glue}
        )


def _note(consequence: str, rejection: Rejection) -> str:
    """What cannot be followed here is left to the GPU. Any other rejection stands."""
    if rejection.failure.kind != "unsupported":
        raise rejection
    return f"{consequence}: {rejection}."


def _call(operation: Operation, kernel: Kernel, case: Case, ledger: Ledger, launches: "_Launches") -> int:
    """Returns the workspace. What `prepare` keeps counts in so far as it outgrows the constants."""
    with Allocations() as memory:
        inputs = operation.inputs(case.shape, seed=0)
        given = memory.held
        with blame_kernel():
            call = kernel.bind(kernel.prepare(inputs, case.knobs), case.knobs)
            ledger.begin(inputs.values())
            inputs.update(dict.fromkeys(kernel.constants))
            began, launched = memory.now, len(launches.kernels)
            with ledger:
                outputs = call(inputs)
    if case.shape in operation.shapes:
        if len(launches.kernels) == launched:
            raise Rejection("fallback", "run launches no kernel of its own")
        ledger.check_share()
    return max(0, memory.peak(began, besides=outputs) - given)


class _Launches:
    """Takes the place of Triton's launcher and of CUDA's."""

    def __init__(self) -> None:
        self.kernels: list[CompiledKernel] = []
        self.entries: set[str] = set()
        self.compilers: set[str] = set()
        self.run, self.disassemble = JITFunction.run, False
        JITFunction.run = lambda function, *args, **kwargs: self._triton(function, args, kwargs)

    def take(self) -> Build:
        compiler = " and ".join(sorted(self.compilers))
        build = Build(compiler=compiler, kernels=self.kernels, cache_entries=sorted(self.entries))
        self.kernels, self.entries = [], set()
        return build

    def _triton(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with blame_kernel("compile"):
            try:
                compiled = self.run(function, *args, **kwargs | {"warmup": True})
            except RuntimeError as error:
                # A failed compiler pass raises a bare error, and prints the reason.
                printed = re.findall(r"error: (.*)", Path(OUTPUT_FILE).read_text(errors="replace"))
                raise Rejection("compile", "\n".join([*printed[:3], describe(error)])) from error
        self.kernels.append(resources.of_triton(compiled, self.disassemble))
        self.entries |= {Path(path).parent.name for path in compiled.metadata_group.values()}
        self.compilers.add(f"Triton {triton.__version__}")
        return compiled

    def cuda(self, binary: "CudaBinary", launch: "CudaLaunch", arguments: list[bytes]) -> None:
        warps = -(-math.prod(launch.block) // 32)
        found = resources.of_cubin(
            binary.name, binary.cubin, binary.ptx, warps, launch.shared_bytes, self.disassemble
        )
        self.kernels.append(found.model_copy(update={"remarks": resources.remarks(binary.log)}))
        self.entries.add(binary.cubin.parent.name)
        self.compilers.add("NVRTC")
