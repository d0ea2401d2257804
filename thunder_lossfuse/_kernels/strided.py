"""Runs a kernel over the rows of strided matrices. All but the addresses is worked out once for each layout."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core.query import UNSCALED, Scaling
from thunder_lossfuse._core.tasks import Task
from thunder_lossfuse._kernels import is_lazy
from thunder_lossfuse._kernels.launch import INTERPRETS, Kernel, Start
from thunder_lossfuse._kernels.layout import REGISTERS, Grid, Matrix, Passes, Placement, tiling

_COARSEST_ALIGNMENT = 64  # bytes: a vector's 8 elements in fp64
_MOST_LAYOUTS = 1024  # of one kernel

Named = dict[str, Any]


@dataclass(frozen=True)
class Strided:
    """A field of a job that has the job's shape, with any strides. The kernel receives it as a `Matrix`."""

    tensor: torch.Tensor
    scaling: Scaling = UNSCALED
    is_output: bool = False


def read(tensor: torch.Tensor | None, scaling: Scaling | None = None) -> Strided | None:
    return None if tensor is None else Strided(tensor, scaling or UNSCALED)


def written(tensor: torch.Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, is_output=True)


def new(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Stands for a tensor that each launch allocates."""
    return torch.empty(shape, dtype=dtype, device="meta")


def new_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta")


@dataclass(frozen=True)
class Launch:
    """`kernel(grid, job)` over the rows of the job's first field.

    `job` is a named tuple of operands, tensors that the kernel indexes as contiguous, floats, and constants that are
    compiled in. A tensor is `new`, or is the argument of the field's name, or a view that starts where that does.
    The last field must be a constant, or Triton 3.6 resets the constants of the matrices to None in a loop.
    """

    kernel: triton.JITFunction
    job: tl.tensor
    dim: int
    dtype: torch.dtype  # of the arithmetic
    passes: Passes


def launcher(describe: Callable[..., Launch]) -> Callable[..., Named]:
    """Turns `describe(task, **more)` into a function that runs the launch, and returns all arguments and new tensors.

    It runs on the device of the task's tensors, and on that device's current stream.
    """
    bound: dict[Hashable, _Bound] = {}

    def launch(task: Task, **more: object) -> Named:
        named, key, index = task._asdict() | more, [], None
        for value in named.values():
            if value is not None and isinstance(value, torch.Tensor):  # a launch may depend on nothing else of it
                address, index = value.data_ptr(), value.get_device() if index is None else index
                alignment = address % _COARSEST_ALIGNMENT if address else None
                value = value.dtype, value.shape, value.stride(), value.get_device(), alignment, value.is_neg()
            key.append(value)
        if index is not None and index >= 0 and index != torch.accelerator.current_device_index():
            with torch.cuda.device(index):
                return launch(task, **more)
        if (found := bound.get(tuple(key))) is None:
            if len(bound) >= _MOST_LAYOUTS:
                bound.clear()
            found = bound[tuple(key)] = _Bound(describe(task, **more))
        return found.run(named)

    return launch


def _placement(operand: Strided, is_copied: bool) -> Placement:
    tensor = new(operand.tensor.shape, operand.tensor.dtype) if is_copied else operand.tensor
    misalignment = tensor.data_ptr() % _COARSEST_ALIGNMENT
    return Placement(tensor.dtype, tensor.stride(), misalignment, operand.scaling, operand.is_output)


class _Bound:
    """All of a launch but the addresses. It holds no tensor."""

    def __init__(self, launch: Launch) -> None:
        fields = launch.job._asdict()
        operands = {name: field for name, field in fields.items() if isinstance(field, Strided)}
        vectors = {name: field for name, field in fields.items() if isinstance(field, torch.Tensor)}
        tensors = vectors | {name: operand.tensor for name, operand in operands.items()}
        self._job, first = type(launch.job), launch.job[0].tensor
        self._device, self._index = first.device, first.get_device()
        for name, value in tensors.items():
            if not value.is_meta and value.device != self._device:
                raise RuntimeError(f"Expected all tensors to be on {self._device}, but {name} is on {value.device}")
        self._new = [
            (name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in tensors.items() if tensor.is_meta
        ]

        copied = {name for name, tensor in tensors.items() if is_lazy(tensor)}
        copied |= {name for name, tensor in vectors.items() if not tensor.is_contiguous()}
        read_bytes = sum(operand.tensor.itemsize for operand in operands.values() if not operand.is_output)
        settings = first.shape, launch.dim, read_bytes, launch.passes, launch.dtype, self._index
        while not (
            tiles := tiling([_placement(operand, name in copied) for name, operand in operands.items()], *settings)
        ):
            copied |= operands.keys()  # the strides are too irregular
        self._tiles, self._kernel = tiles, Kernel(launch.kernel, num_warps=tiles.warps, maxnreg=REGISTERS)
        self._copied = [(name, tensors[name].shape, tensors[name].stride()) for name in copied]
        self._copied_back = [name for name in copied if name in operands and operands[name].is_output]

        layouts = dict(zip(operands, tiles.layouts, strict=True))
        self._tensors = [(place, name, layouts.get(name)) for place, name in enumerate(fields) if name in tensors]
        constants = (None if name in tensors else field for name, field in fields.items())
        self._template = [own if own is None or type(own) is float else tl.constexpr(own) for own in constants]
        self._start: Start | None = None

    def run(self, named: Named) -> Named:
        for name, shape, strides, dtype in self._new:
            named[name] = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
        if not self._tiles.launched:
            return named
        tensors = named.copy() if self._copied else named
        for name, shape, strides in self._copied:
            source = named[name].as_strided(shape, strides)
            tensors[name] = torch.empty(shape, dtype=source.dtype, device=self._device).copy_(source)
        grid = self._tiles.grid
        if self._start is None:
            # 32-bit columns are cheaper, and leave room for the last tile's overshoot.
            types = tl.int32, tl.int32, tl.int64, tl.int32, tl.int32 if grid.classes < 2**30 else tl.int64
            examples = Grid(*types, *grid[len(types) :]), self._filled(tensors, with_addresses=False)
            self._start = self._kernel.bind(examples, self._index)
        self._start(self._tiles.launched, (grid, self._filled(tensors, with_addresses=not INTERPRETS)))
        for name in self._copied_back:
            named[name].copy_(tensors[name])
        return named

    def _filled(self, tensors: Named, with_addresses: bool) -> tuple[object, ...]:
        values = self._template.copy()
        for place, name, layout in self._tensors:
            pointer = tensors[name].data_ptr() if with_addresses else tensors[name]
            values[place] = pointer if layout is None else Matrix(pointer, *layout)
        return self._job(*values)
