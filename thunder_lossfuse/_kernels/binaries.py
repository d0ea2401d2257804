"""Compiles a kernel for an explicit signature.

Triton's own launcher specialises on the values of integers in tuples, so it would compile again for a new row count.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type

from thunder_lossfuse._kernels import direct
from thunder_lossfuse._kernels.layout import REGISTERS, Matrix, Tiling

_compiled: dict[Any, CompiledKernel] = {}


def as_job(kind: type, values: list[Any]) -> Any:
    """Builds a job from the values of a launch, in which a matrix is a plain tuple."""
    return kind(*(Matrix(*value) if type(value) is tuple else value for value in values))


# How a runner takes a tensor.
pointer: Callable[[torch.Tensor], Any] = (
    (lambda each: each) if triton.knobs.runtime.interpret else torch.Tensor.data_ptr
)


def runner(kernel: Any, tiles: Tiling, kind: type, values: list[Any], device: torch.device) -> Callable[..., None]:
    """Returns a function that launches the kernel on values like these, with each tensor given as its `pointer`."""
    if triton.knobs.runtime.interpret:
        return lambda values: kernel[(tiles.launched,)](tiles.grid, as_job(kind, values))
    target = triton.runtime.driver.active.get_current_target()
    start = direct.starter(compiled(kernel, tiles, as_job(kind, values), target, device), device.index)
    return lambda values: start(tiles.launched, (tiles.grid, tuple(values)))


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
