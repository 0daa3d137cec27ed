"""CUDA C++ through the real NVRTC, and other vendors' and generations' chips."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda import pathfinder
from support import EXAMPLE, KERNEL, RMSNORM, edit
from verdicts import ELEMENTWISE, job, running, target

from harness import binaries
from harness.check import check
from harness.compile import compile_kernel
from harness.target import Target

IN_CUDA = (EXAMPLE / "kernels" / "in_cuda.py").read_text()
HOPPER = r'''
import torch
from harness.cuda import CudaKernel, tensor_map
SOURCE = r"""
#include <cuda_bf16.h>
struct alignas(64) TensorMap { char bytes[128]; };
extern "C" __global__ void other(float* out) { *out = 0; }
extern "C" __global__
void tile(const __grid_constant__ TensorMap map, float* out, int n, long long far, float by) {
    extern __shared__ __align__(1024) Element shared[];
    unsigned at = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %2}], [%3];" :: "r"(at), "l"(&map), "r"(n), "r"(at + 8192));
    float4 d = *(float4*)out;
    asm volatile("wgmma.fence.sync.aligned;"
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(far));
    out[threadIdx.x] = (d.x + d.y + d.z + d.w) * by * HALF * ON;
}
"""
def run(x, w, shared=65536):
    out, weights = torch.full_like(x, 1.5), torch.empty(96, 128, dtype=torch.bfloat16, device=x.device)
    CudaKernel(SOURCE, "tile")[(4, 2), 128](
        tensor_map(weights, (32, 64), swizzle=128), out, -7, 2**40, 3,
        shared_bytes=shared, cluster=2, dependent=True, cooperative=True,
        Element="__nv_bfloat16", HALF=0.5, ON=True,
    )
    return out
'''

NARROW_PRODUCT = Target(
    name="narrow",
    source="""
import torch
SHAPES, CHECK_SHAPES = [{"rows": 4096}], [{"rows": 70}]
def make_inputs(rows): return {"a": torch.randn(rows, 64).bfloat16(), "b": torch.randn(8, 64).bfloat16()}
def reference(a, b): return a.float() @ b.float().T
""",
)
BY_TMA_AND_WGMMA = r'''
import torch
from harness.cuda import CudaKernel, tensor_map
product = CudaKernel(r"""
struct alignas(64) TensorMap { char bytes[128]; };
__device__ void fetch(const TensorMap& map, int row, unsigned to, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" :: "r"(to), "l"(&map), "r"(0), "r"(row), "r"(barrier) : "memory");
}
__device__ unsigned long long swizzled(unsigned at) {
    return (at & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}
extern "C" __global__
void product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float2* out, int rows) {
    extern __shared__ char shared[];
    const unsigned left = __cvta_generic_to_shared(shared) + 1023 & ~1023, right = left + 8192;
    const unsigned barrier = right + 1024;
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                     "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 9216;" :: "r"(barrier) : "memory");
        fetch(a, 64 * blockIdx.x, left, barrier);
        fetch(b, 0, right, barrier);
    }
    __syncthreads();
    asm volatile("{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], 0;"
                 "@!full bra again; }" :: "r"(barrier) : "memory");
    float4 d = {};
    for (int bytes = 0; bytes < 128; bytes += 32)
        asm volatile("wgmma.fence.sync.aligned;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
                     : "l"(swizzled(left + bytes)), "l"(swizzled(right + bytes)) : "memory");
    const int row = 64 * blockIdx.x + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    if (row < rows) out[4 * row + threadIdx.x % 4] = {d.x, d.y};
    if (row + 8 < rows) out[4 * (row + 8) + threadIdx.x % 4] = {d.z, d.w};
}
""", "product")
def run(a, b):
    out = a.new_empty(len(a), 8, dtype=torch.float32)
    maps = tensor_map(a, (64, 64), swizzle=128), tensor_map(b, (8, 64), swizzle=128)
    product[-(-len(a) // 128) * 2, 128](*maps, out, len(a), shared_bytes=11264, cluster=2, dependent=True)
    return out
'''  # noqa: E501


def build(operation, source, **knobs):
    made = job(operation, source)
    return compile_kernel(made, made.cases(dict.fromkeys(made.outline.shapes, knobs))[-1:])


def test_with_no_gpu_cuda_compiles_and_is_unverified():
    evidence = check(RMSNORM, IN_CUDA)
    assert (evidence.verdict, evidence.failure.message) == (
        "unverified",
        "CUDA C++ cannot be run without a GPU",
    )
    (kernel,) = evidence.build.kernels
    assert (evidence.build.compiler, kernel.name, kernel.warps, kernel.shared_bytes) == (
        "NVRTC",
        "rmsnorm",
        8,
        32,
    )
    assert kernel.features == ()


def test_each_knob_setting_has_a_binary_that_is_built_once_and_can_travel():
    one, other = (build(RMSNORM, IN_CUDA, THREADS=threads) for threads in (128, 1024))
    assert (one.kernels[0].warps, other.kernels[0].warps) == (4, 32)
    assert one.cache_entries != other.cache_entries
    (files,) = binaries.pack(one.cache_entries).values()
    assert files.keys() == {"kernel.cubin", "kernel.log", "kernel.ptx"}
    cubin = binaries.cache_folder() / one.cache_entries[0] / "kernel.cubin"
    built = cubin.stat().st_mtime_ns
    assert build(RMSNORM, IN_CUDA, THREADS=128) == one
    assert cubin.stat().st_mtime_ns == built


def test_a_whole_product_by_tma_and_wgmma_compiles():
    (kernel,) = build(NARROW_PRODUCT, BY_TMA_AND_WGMMA).kernels
    assert {"tensor cores", "async copies"} <= set(kernel.features)


@pytest.mark.gpu
def test_on_hopper_a_product_by_tma_and_wgmma_passes_and_is_timed(card):
    if card.arch != "sm_90":
        pytest.skip("only Hopper has wgmma")
    evidence = check(NARROW_PRODUCT, BY_TMA_AND_WGMMA, with_profile=False)
    assert (evidence.failure, evidence.timings["rows=4096"].method) == (None, "cuda_graph")


def test_what_ptxas_says_of_slower_code_is_kept_also_from_the_cache():
    assert build(target(), HOPPER).remarks == []
    source = edit(
        HOPPER, "    float4 d =", '    asm volatile("setmaxnreg.inc.sync.aligned.u32 64;");\n    float4 d ='
    )
    for _ in range(2):
        (remark,) = build(target(), source).remarks
        assert "'setmaxnreg' ignored" in remark


def test_a_fatal_error_of_ptxas_leads_with_its_cause():
    sums = ",".join(f"d{i}" for i in range(128))
    source = edit(HOPPER, "void tile(", "__launch_bounds__(1024, 1) void tile(")
    source = edit(source, '"wgmma.fence', '".reg .f32 d<128>; wgmma.fence')
    source = edit(source, "m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}", f"m64n256k16.f32.bf16.bf16 {{{sums}}}")
    source = edit(source, 'aligned 0;"', 'aligned 0; mov.f32 %0, d0;"')
    assert "Insufficient registers (64)" in build(target(), source).failure.headline


def test_wgmma_and_tma_are_found_in_the_machine_code():
    (kernel,) = build(target(), HOPPER).kernels
    assert kernel.features == ("tensor cores", "async copies", "vector loads")
    assert (kernel.shared_bytes, kernel.mma) == (
        65536,
        ("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16",),
    )


@pytest.mark.parametrize(
    ("old", "new", "kind", "cause"),
    [
        (
            "by * HALF",
            "blockIdx.w * HALF",
            "compile",
            'kernel.cu(16): error: class "uint3" has no member "w"',
        ),
        ('SOURCE, "tile"', 'SOURCE, "tiles"', "compile", "function named tiles"),
        ("2**40, 3,", "2**40,", "runtime", "tile takes 5 arguments, not 4"),
        ("out, -7,", "out, out,", "runtime", "Tensor cannot be passed as a parameter of type u32"),
        ("(32, 64)", "(32, 128)", "runtime", "within the swizzle"),
        ("shared=65536", "shared=2**18", "limit", "sm_90 allows 232448"),
    ],
)
def test_a_faulty_cuda_kernel_is_rejected_with_its_cause(old, new, kind, cause):
    failure = build(target(), edit(HOPPER, old, new)).failure
    assert failure.kind == kind
    assert cause in failure.headline


def test_a_stand_in_for_the_driver_gets_the_launch_that_was_asked_for(tmp_path, monkeypatch, capfd, card):
    if card:
        pytest.skip("the real driver is loaded")
    library, headers = tmp_path / "libcuda.so.1", pathfinder.find_nvidia_header_directory("cudart")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", "-o", library]
    subprocess.run([*command, Path(__file__).with_name("fake_driver.c")], check=True)
    ctypes.CDLL(str(library))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", int)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=77))
    exec(HOPPER, names := {})
    names["run"](torch.zeros(4), None)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        "load ELF",
        "find tile",
        "launch 4,2,1 by 128,1,1 with 65536 on 77",
        "cluster 2",
        "dependent 1",
        "cooperative 1",
        f"bf16=1 128x96 stride 256 box 64x32 128B=1; 1.5 -7 {2**40} 3",
    ]
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        names["run"](torch.zeros(4), None, shared=2**18)


def test_a_torch_extension_is_not_built_where_it_cannot_run():
    above = (
        "from torch.utils.cpp_extension import load_inline\nbuilt = load_inline('mine', '', cuda_sources='?')"
    )
    assert check(target(), running("return built.product(x, w)", above=above)).verdict == "unverified"


def test_only_a_kernel_that_imports_the_bindings_needs_them():
    lacking = target(extra="import sys; sys.modules['cuda'] = None")
    assert check(lacking, f"# For the harness, with no cpp_extension.{ELEMENTWISE}").verdict == "passed"
    evidence = check(lacking, IN_CUDA)
    assert (evidence.verdict, "kernel-search[cuda]" in evidence.failure.message) == ("unverified", True)
    assert check(target(), "from cuda import misspelt").failure.kind == "import"


def test_launches_are_diverted_however_the_launcher_is_imported():
    source = edit(
        IN_CUDA,
        "from harness.cuda import CudaKernel",
        "CudaKernel = __import__('har' 'ness.cuda').cuda.CudaKernel",
    )
    assert [kernel.name for kernel in build(RMSNORM, source.replace("harness", "")).kernels] == ["rmsnorm"]


BUILDING = """
import ctypes, os, sys
from torch.utils.cpp_extension import load_inline
from harness.child.native import built_by_hash
os.environ["BUILDER"] = str(os.getpid())
for answer in sys.argv[1:]:
    source = f'extern "C" int answer() {{ return {answer}; }}'
    path = built_by_hash(load_inline)("mine", source, is_python_module=False, no_implicit_headers=True)
    print(ctypes.CDLL(path).answer())
"""


def test_a_killed_build_blocks_no_later_one_and_extensions_may_share_a_name(tmp_path):
    (compiler := tmp_path / "c++").write_text(
        '#!/bin/sh\ncase "$*" in *main.cpp*) kill -KILL $BUILDER; exit 1;; esac\nexec c++ "$@"'
    )
    compiler.chmod(0o755)
    environment = os.environ | {
        "TRITON_CACHE_DIR": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [sys.executable, "-c", BUILDING, "1"]
    subprocess.run(command, env=environment | {"CXX": str(compiler)})
    assert list(tmp_path.glob("extension-*/lock"))
    assert subprocess.check_output([*command, "2"], env=environment, timeout=100).split() == [b"1", b"2"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx950"])
def test_triton_compiles_for_chips_that_are_not_here(arch):
    evidence = check(RMSNORM, KERNEL, arch=arch)
    assert (evidence.verdict, evidence.arch, evidence.card) == ("passed", arch, None)
    assert all(8 <= kernel.registers <= 255 for kernel in evidence.build.kernels)
    assert evidence.build.kernels[-1].features == ("vector loads",)
