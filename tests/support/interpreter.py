"""Has Triton's interpreter round as a GPU does, check what a GPU relies on, and run quickly enough for CI."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def adjust():
    _round_bfloat16()
    _round_eight_bits()
    _multiply_bfloat16()
    _loop_to_a_tensor()
    _add_pairs_at_once()
    _check_alignment_hints()
    _patch_the_language_once_a_launch()
    # Its checks for overflow take longer than the arithmetic, and assert nothing unless it is debugging.
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")  # masked lanes compute with infinities


def _add_pairs_at_once():
    """The stock one calls a reduction's own function for each element."""
    stock_apply = interpreter.ReduceOps.apply_impl

    def apply(reduction, operands):
        if reduction.combine_fn.fn.__name__ == "_add_both":
            return tuple(reduction.sum(each) for each in operands)
        return stock_apply(reduction, operands)

    interpreter.ReduceOps.apply_impl = apply


def _check_alignment_hints():
    """The stock interpreter only records them. On a GPU a false one is a misaligned access."""
    stock_set = interpreter.TensorHandle.set_attr

    def set_attr(handle, name, value):
        if name == "tt.divisibility":
            assert not (handle.data[..., 0] % value[-1]).any(), "a vector does not start on its boundary"
        stock_set(handle, name, value)

    interpreter.TensorHandle.set_attr = set_attr


def _patch_the_language_once_a_launch():
    """The stock interpreter does it at every call of a device function, which takes most of its time."""
    stock_launch = interpreter.GridExecutor.__call__

    def launch(*args, **kwargs):
        scope = interpreter._patch_lang(tl.sum.fn)  # the kernel's own patch leaves out what `tl.sum` uses
        try:
            return stock_launch(*args, **kwargs)
        finally:
            scope.restore()

    interpreter.GridExecutor.__call__ = launch
    interpreter.InterpretedFunction.__call__ = lambda function, *args, **kwargs: function.rewrite()(*args, **kwargs)


def _loop_to_a_tensor():
    """Triton 3.6 takes `int` of an array with one element, which numpy now refuses."""
    stock_patch = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def _multiply_bfloat16():
    """The stock one multiplies their bits as integers."""
    stock_dot = interpreter.InterpreterBuilder.create_dot

    def dot(builder, first, second, *rest):
        return stock_dot(builder, builder.cast_impl(first, tl.float32), builder.cast_impl(second, tl.float32), *rest)

    interpreter.InterpreterBuilder.create_dot = dot


def _round_eight_bits():
    """The stock one neither rounds to the nearest nor saturates."""
    stock_convert = interpreter.InterpreterBuilder.create_fp_to_fp
    formats = {tl.float8e5: torch.float8_e5m2, tl.float8e4nv: torch.float8_e4m3fn}

    def convert(builder, source, target, rounding):
        if (dtype := formats.get(target.scalar)) is None:
            return stock_convert(builder, source, target, rounding)
        largest = torch.finfo(dtype).max
        values = torch.from_numpy(np.array(source.data)).clamp(-largest, largest)
        return interpreter.TensorHandle(values.to(dtype).view(torch.uint8).numpy(), target.scalar)

    interpreter.InterpreterBuilder.create_fp_to_fp = convert


def _round_bfloat16():
    stock_cast = interpreter.InterpreterBuilder.cast_impl

    def cast(builder, source, target):
        """The stock one truncates to bf16, and takes its bits for a number when the other side is not fp32."""
        if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
            return stock_cast(builder, source, target)
        values = torch.from_numpy(np.array(source.data))
        if source.dtype.scalar == tl.bfloat16:
            widened = interpreter.TensorHandle(values.view(torch.bfloat16).float().numpy(), tl.float32)
            return cast(builder, widened, target)
        return interpreter.TensorHandle(values.to(torch.bfloat16).view(torch.uint16).numpy(), tl.bfloat16)

    interpreter.InterpreterBuilder.cast_impl = cast
    interpreter.InterpreterBuilder.get_bf16 = lambda builder, value: cast(builder, builder.get_fp32(value), tl.bfloat16)
