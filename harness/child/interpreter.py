"""Repairs to Triton's interpreter.

It holds bfloat16 in numpy's uint16, and so does integer arithmetic on the bits without complaint.
Holding it in ml_dtypes' bfloat16 makes arithmetic and rounding right.
"""

import sys
from typing import Any, NoReturn

import ml_dtypes
import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter, jit

from harness.child.blame import Rejection

BFLOAT16 = numpy.dtype(ml_dtypes.bfloat16)


class _NoBinary:
    """What a launch returns in the place of a compiled kernel."""

    def __getattr__(self, name: object) -> NoReturn:
        raise Rejection("unsupported", "Triton's interpreter has no compiled kernel to give")

    __getitem__ = __getattr__


def repair_interpreter() -> None:
    numpy_dtype, convert_float = interpreter._get_np_dtype, interpreter._convert_float
    patch_tensor = interpreter._patch_lang_tensor
    launch = interpreter.InterpretedFunction.run
    widen: Any = getattr(interpreter, "_mxfp_value_handle_to_float32", None)
    load, store = interpreter._interpreter.load, interpreter._interpreter.store

    def dtype_with_bfloat16(dtype: Any) -> Any:
        return BFLOAT16 if dtype.scalar == tl.bfloat16 else numpy_dtype(dtype)

    def convert_with_bfloat16(data: Any, source: Any, result: Any, rounding: Any) -> Any:
        if source == tl.bfloat16:
            data, source = data.view(BFLOAT16).astype(numpy.float32), tl.float32
        elif result == tl.bfloat16 and source != tl.float32:
            data, source = convert_float(data, source, tl.float32, rounding).view(numpy.float32), tl.float32
        if result == tl.bfloat16 and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            return data.astype(BFLOAT16)
        return data if source == result else convert_float(data, source, result, rounding)

    def load_bits(pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        other = _bits(other)
        return load(pointers, mask, other, other.dtype if dtype == BFLOAT16 else dtype).view(dtype)

    def widen_operand(operand: Any) -> Any:
        # tl.dot_scaled would take bfloat16 through float16, and lose its range.
        return operand.data.astype(numpy.float32) if operand.dtype == tl.bfloat16 else widen(operand)

    def tensor_with_index(tensor: Any, scope: Any) -> None:
        # Triton 3.6 calls int() on an array here, which numpy 2.4 refuses, in every loop over a range.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch_unseen(function: Any, *args: Any, **kwargs: Any) -> _NoBinary:
        # It copies its arguments with torch, which would be taken for the candidate's use of torch.
        with torch._C._DisableTorchDispatch():
            launch(function, *args, **kwargs)
        return _NoBinary()

    interpreter.InterpretedFunction.run = launch_unseen
    interpreter._get_np_dtype = dtype_with_bfloat16
    interpreter._convert_float = convert_with_bfloat16
    interpreter._interpreter.load = load_bits
    interpreter._interpreter.store = lambda pointers, values, mask: store(pointers, _bits(values), mask)
    interpreter._mxfp_value_handle_to_float32 = widen_operand
    interpreter._patch_lang_tensor = tensor_with_index
    interpreter.InterpreterBuilder.get_bf16 = _constant
    jit.JITFunction.run = _refuse
    # Launches here run one after another, so a dependent one has nothing to wait for.
    for module in (tl.extra.cuda, sys.modules["triton.language.extra.cuda"]):  # Triton loads it twice.
        vars(module).update(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)
    numpy.seterr(all="ignore")


def _bits(values: Any) -> Any:
    """The interpreter's native loads and stores know only numpy's own dtypes."""
    return values.view(numpy.uint16) if values.dtype == BFLOAT16 else values


def _constant(builder: Any, value: float) -> Any:
    return interpreter.TensorHandle(numpy.array([value], BFLOAT16), tl.bfloat16)


def _refuse(function: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Only kernels that the interpreter does not take over, such as Gluon's, are still JITFunctions."""
    raise Rejection("unsupported", f"Triton's interpreter cannot run {function.__name__}")
