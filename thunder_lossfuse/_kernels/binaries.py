"""Compiles a kernel for an explicit signature.

Triton's own launcher specialises on the values of integers in tuples, so it would compile again for a new row count.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type

from thunder_lossfuse._kernels.layout import REGISTERS, Matrix, Tiling
from thunder_lossfuse._platform.versions import series

_compiled: dict[Any, CompiledKernel] = {}
_NO_SCRATCH, _NO_HOOKS = (None, None), (None, None, None)  # arguments of Triton's launcher


def as_job(kind: type, values: list[Any]) -> Any:
    """Builds a job from the values of a launch, in which a matrix is a plain tuple."""
    return kind(*(Matrix(*value) if type(value) is tuple else value for value in values))


# How a runner takes a tensor. Given more than the address, Triton would ask the driver about it at each launch.
pointer: Callable[[torch.Tensor], Any] = (
    (lambda each: each) if triton.knobs.runtime.interpret else torch.Tensor.data_ptr
)


def runner(kernel: Any, tiles: Tiling, kind: type, values: list[Any], device: torch.device) -> Callable[..., None]:
    """Returns a function that launches the kernel on values like these, with each tensor given as its `pointer`."""
    if triton.knobs.runtime.interpret:
        return lambda values: kernel[(tiles.launched,)](tiles.grid, as_job(kind, values))
    driver = triton.runtime.driver.active
    binary = compiled(kernel, tiles, as_job(kind, values), driver.get_current_target(), device)
    public = binary[tiles.launched, 1, 1]  # loads it, also after an attempt that ran out of memory
    stream = partial(driver.get_current_stream, device.index)
    direct = DIRECT_LAUNCHES.get(series(triton.__version__))
    if direct is None or binary.run.global_scratch_size or binary.run.profile_scratch_size:
        return lambda values: public(tiles.grid, tuple(values), stream=stream())
    return direct(binary, tiles, stream)


def _launch_on_3_6(binary: CompiledKernel, tiles: Tiling, stream: Callable[[], int]) -> Callable[..., None]:
    run, launch = binary.run, binary.run.launch
    modes = run.launch_cooperative_grid, run.launch_pdl
    constant = binary.function, *modes, *_NO_SCRATCH, binary.packed_metadata, *_NO_HOOKS, tiles.grid
    return lambda values: launch(tiles.launched, 1, 1, stream(), *constant, tuple(values))


def _launch_on_3_9(binary: CompiledKernel, tiles: Tiling, stream: Callable[[], int]) -> Callable[..., None]:
    run, launch = binary.run, binary.run.launch
    modes, types = (run.launch_cooperative_grid, run.launch_pdl), (run.arg_annotations, run.kernel_signature)
    constant = binary.function, *modes, binary.packed_metadata, *_NO_HOOKS, *_NO_SCRATCH, *types
    return lambda values: launch(tiles.launched, 1, 1, stream(), *constant, (tiles.grid, tuple(values)))


# Triton's private launcher skips bookkeeping that costs as much as the launch. Its arguments change between releases,
# so a release is listed only once the tests have passed with it on a GPU.
DIRECT_LAUNCHES = {"3.6": _launch_on_3_6, "3.9": _launch_on_3_9}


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
