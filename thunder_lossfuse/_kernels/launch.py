"""Compiles and launches a kernel.

Triton's own launcher specialises on the values of integers in tuples, so it would compile again for a new row count.
Here the signature is explicit, and everything but the addresses is worked out once for each shape.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type

from thunder_lossfuse._kernels.layout import REGISTERS, Matrix, Passes, Placement, Tiling, tiling
from thunder_lossfuse._tasks import UNSCALED, Scaling

_COARSEST_ALIGNMENT = 64  # bytes: a vector's 8 elements in fp64
_BY_VALUE = frozenset((type(None), bool, float, str))
_MOST_PLANS = 4096
_plans: dict[Any, Callable[[Any], None]] = {}
_compiled: dict[Any, CompiledKernel] = {}


class Operand:
    """A field of a job that has the job's shape, with any strides. The kernel receives it as a `Matrix`."""

    __slots__ = ("is_output", "scaling", "tensor")

    def __init__(self, tensor: torch.Tensor, scaling: Scaling | None, is_output: bool) -> None:
        self.tensor, self.scaling, self.is_output = tensor, scaling, is_output


def read(tensor: torch.Tensor | None, scaling: Scaling | None = None) -> Operand | None:
    if tensor is None:
        return None
    return Operand(tensor.resolve_neg() if tensor.is_neg() else tensor, None if scaling is UNSCALED else scaling, False)


def written(tensor: torch.Tensor | None) -> Operand | None:
    return None if tensor is None else Operand(tensor, None, True)


def launch(kernel: Any, job: Any, dim: int, dtype: torch.dtype, passes: Passes) -> None:
    """Runs `kernel(grid, job)` over the rows of the job's first field, on its device and that device's stream.

    `job` is a named tuple of operands, contiguous tensors, floats, and constants that are compiled in. Its last
    field must be a constant, or Triton 3.6 resets the constants of the matrices to None in a loop.
    """
    first = job[0].tensor
    device = first.device
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, job, dim, dtype, passes)
    fields = tuple([field if type(field) in _BY_VALUE else _described(field) for field in job])
    key = kernel.fn, fields, first.shape, dim, dtype, passes, device
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(kernel, type(job), *key[1:]) or partial(_on_copies, kernel, dim, dtype, passes)
    return plan(job)


def _on_copies(kernel: Any, dim: int, dtype: torch.dtype, passes: Passes, job: Any) -> None:
    """For strides that are too irregular."""
    dense = [
        Operand(field.tensor.contiguous(), field.scaling, field.is_output) if type(field) is Operand else field
        for field in job
    ]
    launch(kernel, type(job)(*dense), dim, dtype, passes)
    for field, copy in zip(job, dense, strict=True):
        if type(field) is Operand and field.is_output:
            field.tensor.copy_(copy.tensor)


def _described(field: Operand | torch.Tensor) -> Any:
    if not isinstance(field, Operand):
        return field.dtype
    tensor = field.tensor
    return tensor.dtype, tensor.stride(), tensor.data_ptr() % _COARSEST_ALIGNMENT, field.scaling, field.is_output


def _plan(
    kernel: Any,
    kind: type,
    fields: tuple[Any, ...],
    shape: Sequence[int],
    dim: int,
    dtype: torch.dtype,
    passes: Passes,
    device: torch.device,
) -> Callable[[Any], None] | None:
    operands = {position: field for position, field in enumerate(fields) if type(field) is tuple}
    read_bytes = sum(each[0].itemsize for each in operands.values() if not each[-1])
    placements = [Placement(each[0], each[1], each[2], each[3] or UNSCALED) for each in operands.values()]
    tiles = tiling(shape, dim, placements, read_bytes, passes, dtype, device)
    if tiles is None:
        return None
    layouts = dict(zip(operands, tiles.layouts, strict=True))
    pointers = [position for position, field in enumerate(fields) if isinstance(field, torch.dtype)]
    template = [field if field is None or type(field) is float else tl.constexpr(field) for field in fields]
    runner = None

    def run(job: Any) -> None:
        nonlocal runner
        if not tiles.launched:
            return
        values = template.copy()
        for position in pointers:
            values[position] = job[position]
        for position, layout in layouts.items():
            values[position] = Matrix(job[position].tensor, *layout)
        bound = kind(*values)
        runner = runner or _runner(kernel, tiles, bound, device)
        runner(tiles.grid, bound)

    return run


def _runner(kernel: Any, tiles: Tiling, job: Any, device: torch.device) -> Callable[..., None]:
    if triton.knobs.runtime.interpret:
        return kernel[(tiles.launched,)]
    target = triton.runtime.driver.active.get_current_target()
    return compiled(kernel, tiles, job, target, device)[(tiles.launched, 1, 1)]


def compiled(kernel: Any, tiles: Tiling, job: Any, target: GPUTarget, device: torch.device) -> CompiledKernel:
    # 32-bit columns are cheaper, and leave room for the last tile's overshoot.
    counts = ("i32", "i32", "i64", "i32", "i32" if tiles.grid.classes < 2**30 else "i64")
    signature = {"grid": type(tiles.grid)(*counts, *_type_of(tiles.grid)[len(counts) :]), "job": _type_of(job)}
    constants = dict(_constants((tiles.grid, job)))
    key = (kernel, *signature.values(), *constants.values(), tiles.warps, target, device)
    if key not in _compiled:
        # Contracting x·scale - max would subtract a rounded max from an unrounded product.
        options = {"num_warps": tiles.warps, "maxnreg": REGISTERS, "enable_fp_fusion": False}
        _compiled[key] = triton.compile(ASTSource(kernel, signature, constants), target, options)
    return _compiled[key]


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_type_of, value))
    if isinstance(value, torch.Tensor):
        return mangle_type(value)
    return {int: "i64", float: "fp64"}.get(type(value), "constexpr")


def _constants(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for position, inner in enumerate(value):
            yield from _constants(inner, (*path, position))
    elif value is None or isinstance(value, tl.constexpr):
        yield path, getattr(value, "value", None)
