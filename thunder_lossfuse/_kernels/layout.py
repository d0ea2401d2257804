"""On the host: how strided tensors become rows, and how rows are dealt out to programs."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core.query import Scaling

_VECTOR_BYTES = 16
_STORE_BYTES = 256  # stores that start at such a boundary fill whole cache lines
REGISTERS = 64  # a thread, so that a multiprocessor holds 32 warps
_WARP = 32
_SHORT_ROW, _LONG_ROW = 4096, 16384
_WAVES = 16  # of programs that loop, so that none runs long after the others
_MOST_PROGRAMS = 2**31 - 1  # of a launch
ALIGNED, SCATTERED = 0, -1  # phases; see `Matrix`


class Passes(enum.Enum):
    """What a kernel does with a row, which decides its tile."""

    READ = enum.auto()
    WRITE = enum.auto()  # as it reads
    SELDOM_WRITE = enum.auto()  # few programs, each in a loop, as they mostly find nothing to do
    READ_THEN_WRITE = enum.auto()  # reading the row again, from the cache


class Grid(NamedTuple):
    """Rows are numbered by an outer and an inner index. A program takes `rows` of them, `lanes`·`group` at a time."""

    offset: tl.tensor  # added to a program's number
    programs: tl.tensor
    inner: tl.tensor
    programs_per_outer: tl.tensor
    classes: tl.tensor
    rows: tl.constexpr
    lanes: tl.constexpr
    group: tl.constexpr  # the elements of one 16-byte access
    is_one_tile: tl.constexpr
    dtype: tl.constexpr  # of the arithmetic


class Matrix(NamedTuple):
    pointer: tl.tensor
    outer_stride: tl.tensor
    inner_stride: tl.tensor
    class_stride: tl.tensor
    # ALIGNED if all rows are whole vectors, SCATTERED if they hold none, and otherwise a number that
    # is shared by the matrices whose rows reach a vector boundary at the same column.
    phase: tl.constexpr
    is_repeated: tl.constexpr  # every row is the same one
    boundary: tl.constexpr  # in elements; a row's vectors start at the first multiple of it
    is_scaled: tl.constexpr
    scale: tl.tensor
    is_capped: tl.constexpr
    cap: tl.tensor


class Placement(NamedTuple):
    """All that a launch needs to know of a matrix, but for its address."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int  # of the address, in bytes
    scaling: Scaling
    is_output: bool


@dataclass(frozen=True)
class Tiling:
    launched: int  # programs
    warps: int
    grid: Grid
    layouts: list[tuple[Any, ...]]  # of each matrix, all fields but the pointer


@cache
def resources(device: int) -> tuple[int, int]:
    """The number of multiprocessors, and the bytes of L2 cache. The interpreter stands for one multiprocessor."""
    if device < 0:
        return 1, 2**18
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.L2_cache_size


def _row_axes(shape: Sequence[int], dim: int, matrices: Sequence[Placement]) -> list[tuple[int, list[int]]]:
    """Returns the size and strides of at least two row dimensions, merged where all matrices allow it."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if axis == dim or size == 1:
            continue
        strides = [matrix.strides[axis] for matrix in matrices]
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    # A missing inner dimension gets the strides that a second row would have, so that N = 1 compiles nothing new.
    axes = axes or [(1, [shape[dim] * matrix.strides[dim] for matrix in matrices])]
    return [(1, [0] * len(matrices))] * (2 - len(axes)) + axes


def _tile(passes: Passes, classes: int, read_bytes: int, is_capped: bool, device: int) -> tuple[int, int, int]:
    """Returns a program's warps, and the rows and columns that it holds at once. The rules are fitted on an H100."""
    width = triton.next_power_of_2(max(classes, 1))
    # A thread's share is bounded by its registers.
    per_thread = 8 if read_bytes >= 8 else 16
    if width <= _SHORT_ROW:
        warps = 1 if width <= 1024 else width // (_WARP * per_thread)
    elif passes in (Passes.WRITE, Passes.SELDOM_WRITE):
        warps = 32 if width > 2**16 else 16
    else:
        per_thread *= 2 if read_bytes <= 2 and not is_capped else 1
        multiprocessors, cache_bytes = resources(device)
        # Larger programs mean fewer rows in flight, and those must stay in the L2 cache beside the stores.
        share = 3 / 2 * classes * read_bytes / (cache_bytes / multiprocessors)
        fitting = 32 if share > 1 / 2 else min(16, triton.next_power_of_2(math.ceil(64 * share)))
        warps = 8 if passes is Passes.READ else fitting
    warps = max(1, min(warps, width // (_WARP * per_thread)))
    elements = warps * _WARP * per_thread
    return warps, max(1, elements // width), min(width, elements)


def _tile_across_rows(classes: int, width: int, read_bytes: int) -> tuple[int, int, int]:
    """Chooses a tile for a matrix whose rows, and not whose classes, are next to each other in memory."""
    if classes > _LONG_ROW:  # a lane adds its tiles one by one, and thousands of equal terms would lose digits
        return 32, 16, 512 if read_bytes >= 8 else 1024
    return 8, max(32, 2048 // width), min(64, width)


def _stride(value: int, constants: tuple[int, ...]) -> Any:
    return tl.constexpr(value) if value in constants else value


def tiling(
    matrices: Sequence[Placement],
    shape: Sequence[int],
    dim: int,
    read_bytes: int,
    passes: Passes,
    dtype: torch.dtype,
    device: int,
) -> Tiling | None:
    """Returns None if the rows must be made contiguous first. `read_bytes` is the sum over all operands."""
    axes, classes = _row_axes(shape, dim, matrices), shape[dim]
    if len(axes) > 2:
        return None
    (outer, outer_strides), (inner, inner_strides) = axes
    class_strides = [matrix.strides[dim] if classes > 1 else 1 for matrix in matrices]
    runs_across_rows = class_strides[0] != 1 and inner_strides[0] == 1
    warps, rows, width = _tile(passes, classes, read_bytes, matrices[0].scaling.cap is not None, device)
    if runs_across_rows:
        warps, rows, width = _tile_across_rows(classes, width, read_bytes)
    vector = _VECTOR_BYTES // min(matrix.dtype.itemsize for matrix in matrices)
    group = min(width, vector)

    phases: dict[tuple[int, ...], int] = {(0, 0, 0, 0): ALIGNED}
    layouts = []
    for matrix, *strides in zip(matrices, outer_strides, inner_strides, class_strides, strict=True):
        offsets = (matrix.misalignment // matrix.dtype.itemsize, *strides[:2], classes)
        phase = phases.setdefault(tuple(offset % vector for offset in offsets), len(phases))
        # The elements before and after a row's vectors take a lane each.
        if strides[2] != 1 or width < vector or (phase != ALIGNED and width < 2 * vector * vector):
            phase = SCATTERED
        boundary = _STORE_BYTES // matrix.dtype.itemsize
        if not matrix.is_output or width // group < boundary + group:
            boundary = group
        layouts.append(
            (
                strides[0],
                _stride(strides[1], (1,) if runs_across_rows else ()),
                _stride(strides[2], (0, 1)),
                tl.constexpr(phase),
                tl.constexpr(strides[:2] == [0, 0]),
                tl.constexpr(boundary),
                tl.constexpr(matrix.scaling.scale != 1),
                float(matrix.scaling.scale),
                tl.constexpr(matrix.scaling.cap is not None),
                float(matrix.scaling.cap or 0),
            )
        )

    programs_per_outer = math.ceil(inner / rows)
    constants = rows, width // group, group, classes <= width, tl.float64 if dtype is torch.float64 else tl.float32
    launched = programs = outer * programs_per_outer
    if programs > _MOST_PROGRAMS and outer > 1:
        return None
    if passes is Passes.SELDOM_WRITE:
        launched = min(programs, _WAVES * resources(device)[0] * 32 // warps)
    grid = Grid(0, programs, inner, programs_per_outer, classes, *map(tl.constexpr, constants))
    return Tiling(launched, warps, grid, layouts)
