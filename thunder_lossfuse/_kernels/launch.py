"""Launches a kernel. All but the addresses is worked out once for each shape, to keep the host's time short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from thunder_lossfuse._core.tasks import UNSCALED, Scaling, Task
from thunder_lossfuse._kernels import binaries, is_lazy
from thunder_lossfuse._kernels.layout import Passes, Placement, tiling

_COARSEST_ALIGNMENT = 64  # bytes: a vector's 8 elements in fp64
_MOST_PLANS = 1024  # of one kernel

Named = dict[str, Any]


@dataclass(frozen=True)
class Operand:
    """A field of a job that has the job's shape, with any strides. The kernel receives it as a `Matrix`."""

    tensor: torch.Tensor
    scaling: Scaling = UNSCALED
    is_output: bool = False


def read(tensor: torch.Tensor | None, scaling: Scaling | None = None) -> Operand | None:
    return None if tensor is None else Operand(tensor, scaling or UNSCALED)


def written(tensor: torch.Tensor | None) -> Operand | None:
    return None if tensor is None else Operand(tensor, is_output=True)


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

    kernel: Any
    job: Any
    dim: int
    dtype: torch.dtype  # of the arithmetic
    passes: Passes


def launcher(describe: Callable[..., Launch]) -> Callable[..., Named]:
    """Turns `describe(task, **more)` into a function that runs the launch, and returns all arguments and new tensors.

    It runs on the device of the task's tensors, and on that device's current stream.
    """
    plans: dict[Any, _Plan] = {}

    def launch(task: Task, **more: Any) -> Named:
        named = vars(task) | more
        key = tuple([_signature(value) if isinstance(value, torch.Tensor) else value for value in named.values()])
        index = next(iter(named.values())).get_device()
        if index >= 0 and index != torch.accelerator.current_device_index():
            with torch.cuda.device(index):
                return launch(task, **more)
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[key] = _Plan(describe(task, **more))
        return plan.run(named)

    return launch


def _signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A plan may depend on nothing else of a tensor."""
    address = tensor.data_ptr()
    alignment = address % _COARSEST_ALIGNMENT if address else None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device(), alignment, tensor.is_neg()


def _placement(operand: Operand, is_copied: bool) -> Placement:
    tensor = new(operand.tensor.shape, operand.tensor.dtype) if is_copied else operand.tensor
    misalignment = tensor.data_ptr() % _COARSEST_ALIGNMENT
    return Placement(tensor.dtype, tensor.stride(), misalignment, operand.scaling, operand.is_output)


class _Plan:
    """All of a launch but the addresses. It holds no tensor."""

    def __init__(self, launch: Launch) -> None:
        fields = dict(zip(type(launch.job).__annotations__, launch.job, strict=True))
        operands = {name: field for name, field in fields.items() if isinstance(field, Operand)}
        vectors = {name: field for name, field in fields.items() if isinstance(field, torch.Tensor)}
        tensors = vectors | {name: operand.tensor for name, operand in operands.items()}
        self._kernel, self._kind, self._device = launch.kernel, type(launch.job), launch.job[0].tensor.device
        for name, each in tensors.items():
            if not each.is_meta and each.device != self._device:
                raise RuntimeError(f"Expected all tensors to be on {self._device}, but {name} is on {each.device}")
        self._new = [(name, each.shape, each.stride(), each.dtype) for name, each in tensors.items() if each.is_meta]

        copied = {name for name, each in tensors.items() if is_lazy(each)}
        copied |= {name for name, each in vectors.items() if not each.is_contiguous()}
        read_bytes = sum(operand.tensor.itemsize for operand in operands.values() if not operand.is_output)
        settings = launch.job[0].tensor.shape, launch.dim, read_bytes, launch.passes, launch.dtype, self._device
        while not (tiles := tiling([_placement(each, name in copied) for name, each in operands.items()], *settings)):
            copied |= operands.keys()  # the strides are too irregular
        self._tiles = tiles
        self._copied = [(name, tensors[name].shape, tensors[name].stride()) for name in copied]
        self._copied_back = [name for name in copied if name in operands and operands[name].is_output]

        places = list(fields)
        self._vectors = [(places.index(name), name) for name in vectors]
        self._matrices = [(places.index(name), name, each) for name, each in zip(operands, tiles.layouts, strict=True)]
        constants = (None if name in tensors else field for name, field in fields.items())
        self._template = [each if each is None or type(each) is float else tl.constexpr(each) for each in constants]
        self._runner: Callable[..., None] | None = None

    def run(self, named: Named) -> Named:
        for name, shape, strides, dtype in self._new:
            named[name] = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
        if not self._tiles.launched:
            return named
        tensors = named.copy() if self._copied else named
        for name, shape, strides in self._copied:
            source = named[name].as_strided(shape, strides)
            tensors[name] = torch.empty(shape, dtype=source.dtype, device=self._device).copy_(source)
        if self._runner is None:
            example = self._values(tensors, lambda tensor: tensor)
            self._runner = binaries.runner(self._kernel, self._tiles, self._kind, example, self._device)
        self._runner(self._values(tensors, binaries.pointer))
        for name in self._copied_back:
            named[name].copy_(tensors[name])
        return named

    def _values(self, tensors: Named, pointer: Callable[[torch.Tensor], Any]) -> list[Any]:
        values = self._template.copy()
        for place, name in self._vectors:
            values[place] = pointer(tensors[name])
        for place, name, layout in self._matrices:
            values[place] = (pointer(tensors[name]), *layout)
        return values
