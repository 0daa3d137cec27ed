"""What a compiled kernel takes of the chip, and which instructions it really has, read from its binary."""

import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

from harness.evidence import CompiledKernel
from harness.sass import features, operand_races

MMA = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*")
REMARK = re.compile(r"^ptxas [^:\n]*: (.*(?:Performance Loss|ignored).*)", re.MULTILINE)
REGISTER_OPERAND = re.compile(r"wgmma\.mma_async[^;]*\},\s*\{")


@cache
def of_triton(compiled: Any, disassemble: bool) -> CompiledKernel:
    name, warps, shared = compiled.metadata.name, compiled.metadata.num_warps, compiled.metadata.shared
    if "amdgcn" in compiled.asm:
        return _of_amdgcn(name, compiled.asm["amdgcn"], warps, shared)
    cubin = next(Path(path) for path in compiled.metadata_group.values() if path.endswith(".cubin"))
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    # Triton's shared memory is all dynamic. What the binary lists besides is the driver's own kibibyte.
    found = of_cubin(name, cubin, compiled.asm["ptx"], warps, shared, disassemble)
    return found.model_copy(update={"shared_bytes": shared, "tensor_memory_columns": columns})


@cache
def of_cubin(
    name: str, cubin: Path, ptx: str, warps: int, dynamic_bytes: int, disassemble: bool
) -> CompiledKernel:
    report = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin).partition(f"Function {name}:")[
        2
    ]
    usage = {key: int(count) for key, count in re.findall(r"(\w+):(\d+)", report.splitlines()[1])}
    may_race = bool(REGISTER_OPERAND.search(ptx))
    sass = _machine_code(name, cubin) if disassemble or may_race else ""
    reserved = 1024 * bool(usage["SHARED"] and re.search(r"\.target sm_(9|\d\d)\d", ptx))
    return CompiledKernel(
        name=name,
        warps=warps,
        registers=usage["REG"],
        spill_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=usage["SHARED"] - reserved + dynamic_bytes,
        mma=tuple(sorted(set(MMA.findall(ptx)))),
        operand_races=operand_races(sass) if may_race else 0,
        features=features(sass) if sass else None,
    )


def remarks(log: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(REMARK.findall(log)))


def _machine_code(name: str, cubin: Path) -> str:
    store = get_cache_manager(hashlib.sha256(cubin.read_bytes()).hexdigest())
    if not store.get_file("listing.sass"):
        store.put(
            _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin), "listing.sass"
        )
    sections = Path(store.get_file("listing.sass")).read_text().split("\t.section\t")
    return next(section for section in sections if section.startswith(f".text.{name},"))


def _of_amdgcn(name: str, assembly: str, warps: int, shared: int) -> CompiledKernel:
    counts = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size): +(\d+)", assembly))
    return CompiledKernel(
        name=name,
        warps=warps,
        registers=int(counts["vgpr_count"]),
        spill_bytes=int(counts["private_segment_fixed_size"]),
        shared_bytes=shared,
        mma=tuple(sorted(set(re.findall(r"\bv_s?mfma\w+", assembly)))),
        features=features(assembly),
    )


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)
