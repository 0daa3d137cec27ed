"""CUDA C++ in a candidate: built by NVRTC in a fraction of a second, and launched on torch's stream.

This file needs only what a CUDA build of torch installs, so an export carries a copy of it.
"""

import ctypes
import hashlib
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from cuda import pathfinder
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

_TENSOR_MAP_TYPES = {
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32",
    torch.float64: "FLOAT64",
    torch.int32: "INT32",
    torch.int64: "INT64",
}
_Extent = int | Sequence[int]


class CudaCompileError(Exception):
    """NVRTC refused the source."""


@dataclass(frozen=True)
class CudaBinary:
    name: str
    cubin: Path
    ptx: str
    parameters: tuple[tuple[str, int], ...]
    """Each one's kind in PTX (f for floating), and its size."""
    log: str


@dataclass(frozen=True)
class CudaLaunch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    cluster: tuple[int, ...]
    dependent: bool
    cooperative: bool


class CudaKernel:
    """An `extern "C" __global__` function, called as `kernel[grid, block](*arguments, KNOB=value)`.

    Each keyword becomes a `constexpr` or, if it is a string, a type alias, but for these: `shared_bytes` of
    dynamic shared memory, the `cluster` of blocks, `dependent` for programmatic dependent launch, and
    `cooperative` for blocks that must all run at once.
    """

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name

    def __getitem__(self, extents: tuple[_Extent, _Extent]) -> Callable[..., None]:
        return partial(self._call, *extents)

    def _call(
        self,
        grid: _Extent,
        block: _Extent,
        *arguments: Any,
        shared_bytes: int = 0,
        cluster: _Extent = 1,
        dependent: bool = False,
        cooperative: bool = False,
        **constants: bool | int | float | str,
    ) -> None:
        prelude = "".join(_declaration(*constant) for constant in constants.items())
        binary = _build(self.source, self.name, prelude, torch.cuda.get_device_capability())
        if len(arguments) != len(binary.parameters):
            raise TypeError(f"{self.name} takes {len(binary.parameters)} arguments, not {len(arguments)}")
        packed = [_pack(value, *kind) for value, kind in zip(arguments, binary.parameters, strict=True)]
        launch = CudaLaunch(
            _three(grid), _three(block), shared_bytes, _three(cluster), dependent, cooperative
        )
        _launch(binary, launch, packed)


def tensor_map(tensor: torch.Tensor, box: Sequence[int], swizzle: int = 0) -> bytes:
    """A TMA descriptor, for a `const __grid_constant__` parameter of 128 bytes that is aligned to 64.

    `box` is in torch's order of dimensions, and `swizzle` is 0, 32, 64 or 128 bytes.
    """
    strides = [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    if len(box) != tensor.dim() or tensor.stride(-1) != 1 or any(stride % 16 for stride in strides):
        raise ValueError(
            "TMA needs a box size for each dimension, dense rows, and strides that are multiples of 16 bytes"
        )
    if max(box) > 256 or (row := box[-1] * tensor.itemsize) % 16 or row > (swizzle or row):
        raise ValueError(
            "a box has sides of at most 256, and rows of a multiple of 16 bytes within the swizzle"
        )
    kind = _TENSOR_MAP_TYPES.get(tensor.dtype) or f"UINT{8 * tensor.itemsize}"
    return _encode(kind, tensor.data_ptr(), tensor.shape[::-1], strides[::-1], box[::-1], swizzle)


def _declaration(name: str, value: object) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};\n"
    return f"constexpr auto {name} = {str(value).lower()}{'f' * isinstance(value, float)};\n"


def _three(extent: _Extent) -> tuple[int, ...]:
    return (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]


def _pack(value: Any, kind: str, size: int) -> bytes:
    if isinstance(value, bytes) and len(value) == size:
        return value
    if size == 8 and kind != "f" and (value is None or isinstance(value, torch.Tensor)):
        return struct.pack("Q", 0 if value is None else value.data_ptr())
    if (
        size in (4, 8)
        and isinstance(value, int | float)
        and (kind == "f" or (kind == "b" and isinstance(value, float)))
    ):
        return struct.pack("f" if size == 4 else "d", value)
    if isinstance(value, int) and size <= 8:
        return value.to_bytes(size, "little", signed=value < 0)
    raise TypeError(f"a {type(value).__name__} cannot be passed as a parameter of type {kind}{8 * size}")


@cache
def _build(source: str, name: str, prelude: str, capability: tuple[int, int]) -> CudaBinary:
    """Triton's cache holds it, by the hash of all that it depends on."""
    arch = "sm_{}{}".format(*capability) + "a" * (capability[0] >= 9)
    includes = "".join(f"#include <{header}>\n" for header in re.findall(r"#include <(cuda_\w+\.h)>", source))
    text = f"{includes}{prelude}#line 1\n{source}"
    store = get_cache_manager(
        hashlib.sha256(repr([text, arch, nvrtc.nvrtcVersion()[1:]]).encode()).hexdigest()
    )
    if not (store.get_file("kernel.log") and store.get_file("kernel.ptx")):
        for suffix, data in zip(("cubin", "log", "ptx"), _compile(text, arch), strict=True):
            store.put(data, f"kernel.{suffix}")
    assembly = Path(store.get_file("kernel.ptx")).read_text()
    if (entry := re.search(rf"\.entry {re.escape(name)}\(([^)]*)\)", assembly)) is None:
        raise CudaCompileError(f'the source has no extern "C" __global__ function named {name}')
    declared = re.findall(r"\.param.*?\.([usfb])(\d+)\b[^\[\n]*(?:\[(\d+)\])?", entry[1])
    parameters = tuple((kind, int(bits) // 8 * int(count or 1)) for kind, bits, count in declared)
    log = Path(store.get_file("kernel.log")).read_text(errors="replace")
    return CudaBinary(name, Path(store.get_file("kernel.cubin")), assembly, parameters, log)


def _compile(text: str, arch: str) -> tuple[bytes, bytes, bytes]:
    headers = filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl")))
    options = [f"--gpu-architecture={arch}", "--std=c++20", *(f"--include-path={path}" for path in headers)]
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))

    def read(part: str) -> bytes:
        data = bytes(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, data))
        return data

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = read("ProgramLog").rstrip(b"\0")
        if failed:
            first = re.search(rb"(?m)^.*\b(error|fatal)\b[^:\n]*:", log)
            raise CudaCompileError(log[first.start() if first else 0 :].decode(errors="replace").strip())
        return read("CUBIN"), log, read("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _function(binary: CudaBinary, device: int) -> Any:
    module = _checked(driver.cuModuleLoadData(binary.cubin.read_bytes()))
    return _checked(driver.cuModuleGetFunction(module, binary.name.encode()))


def _launch(binary: CudaBinary, launch: CudaLaunch, arguments: list[bytes]) -> None:
    if 0 in launch.grid:
        return
    function, config = _function(binary, torch.cuda.current_device()), driver.CUlaunchConfig()
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, most_shared, launch.shared_bytes))
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    config.attrs = attributes = _attributes(launch)
    config.numAttrs = len(attributes)
    buffers = [ctypes.create_string_buffer(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def _attributes(launch: CudaLaunch) -> list[Any]:
    cluster, dependent, cooperative = (driver.CUlaunchAttribute() for _ in range(3))
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
    dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    cooperative.value.cooperative = 1
    wanted = launch.cluster != (1, 1, 1), launch.dependent, launch.cooperative
    return list(compress((cluster, dependent, cooperative), wanted))


def _encode(
    kind: str, address: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> bytes:
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(sizes),
        address,
        list(map(driver.cuuint64_t, sizes)),
        list(map(driver.cuuint64_t, strides or [0])),
        list(map(driver.cuuint32_t, box)),
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


def _checked(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the value if there is one."""
    if returned[0]:
        raise RuntimeError(returned[0].name)
    return returned[-1]
