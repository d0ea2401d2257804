"""Which tensors of a trace share memory in eager. A trace has no strides, so torch is asked, on fake tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import devices, dtypes, prims
from thunder.core.proxies import NumberProxy, TensorProxy, pyval
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.utils import sequencify
from torch import Tensor

from thunder_lossfuse._core.tensors import is_detached, torch_dtype
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.operators import log_softmax, softmax
from thunder_lossfuse._thunder.traces.dataflow import DETACH, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.sites import walk


def _in_order(tensor: Tensor, ranks: Sequence[int]) -> Tensor:
    outermost_first = sorted(range(tensor.ndim), key=lambda dim: -ranks[dim])
    return tensor.permute(outermost_first).contiguous().permute([*map(outermost_first.index, range(tensor.ndim))])


def _broadcast(tensor: Tensor, shape: Sequence[int], kept: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(None) if dim in kept else None for dim in range(len(shape)))].expand(shape)


def _sliced(tensor: Tensor, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Tensor:
    return tensor[tuple(map(slice, starts, ends, steps or [1] * len(ends)))]


# What Thunder's views consist of, in torch.
_IN_TORCH: dict[Any, Callable[..., Tensor]] = {
    prims.shallow_copy: lambda tensor: tensor,
    prims.reshape: torch.reshape,
    prims.squeeze: lambda tensor, dims: tensor.squeeze(tuple(dims)),
    prims.transpose: torch.permute,
    prims.slice_prim: _sliced,
    prims.broadcast_in_dim: _broadcast,
    prims.stride_order: _in_order,
    prims.unfold: Tensor.unfold,
    ltorch.diagonal: torch.diagonal,
}
_RESHAPES = {prims.shallow_copy, prims.reshape, prims.squeeze, prims.stride_order, *DETACH}
_FOR_ANY_SIZES = {prims.shallow_copy, prims.transpose, prims.stride_order, ltorch.diagonal, *DETACH}
_AS_STRIDED = internals.torch_to_thunder[Tensor.as_strided]  # it depends on where its operand's elements lie
# These return their operand, a view of it or a copy, by their arguments.
_SOMETIMES_VIEWS = (ltorch.getitem, ltorch.to, ltorch.type_as, ltorch.torch_type, ltorch.cuda, ltorch.dropout)
# Their result has strides of its own, whatever those of the operands.
_REARRANGING = (prims.OpTags.MATMUL_OP, prims.OpTags.REDUCTION_OP, prims.OpTags.AUTO_REGISTERED)


@dataclass(frozen=True)
class View:
    base: TensorProxy
    result: TensorProxy
    bsym: BoundSymbol
    # From a tensor like the base to the view. None if that is unknown, or holds only for today's symbolic sizes.
    in_torch: Callable[[Tensor], Tensor] | None
    is_reshape: bool = False  # it has all the base's elements, in their order

    @property
    def is_detach(self) -> bool:
        return self.bsym.sym in DETACH


class Views:
    """Learns the views among operations that are added in program order. A tensor that is no view is a root."""

    def __init__(self) -> None:
        self._mode = torch_internals.fake_tensor_mode()
        self._makers: dict[str, BoundSymbol] = {}
        self._views: dict[str, View | None] = {}
        self._examples: dict[str, Tensor] = {}  # with eager's strides

    def add_input(self, tensor: TensorProxy, real: Tensor) -> None:
        self._examples[tensor.name] = self._empty(tensor, real.stride())

    def add(self, bsym: BoundSymbol, follow_strides: bool = False) -> None:
        """Unless their strides are followed, roots count as contiguous."""
        given = {tensor.name for tensor in tensor_inputs(bsym)}
        for result in (result for result in tensor_outputs(bsym) if result.name not in given):
            self._makers[result.name] = bsym
            if follow_strides and type(result) is TensorProxy and self.of(result) is None:
                self._follow_strides(result, bsym)

    def of(self, tensor: TensorProxy) -> View | None:
        if tensor.name not in self._views:
            bsym = self._makers.get(tensor.name) if type(tensor) is TensorProxy else None
            self._views[tensor.name] = bsym and next(filter(None, self._candidates(bsym, tensor)), None)
        return self._views[tensor.name]

    def chain(self, tensor: TensorProxy) -> list[View]:
        """Lists the views from the root to the tensor."""
        views = []
        while view := self.of(tensor):
            views.append(view)
            tensor = view.base
        return views[::-1]

    def root(self, tensor: TensorProxy) -> TensorProxy:
        return next((view.base for view in self.chain(tensor)), tensor)

    def example(self, tensor: TensorProxy) -> Tensor:
        self.of(tensor)
        if tensor.name not in self._examples:
            self._examples[tensor.name] = self._empty(tensor)
        return self._examples[tensor.name]

    def _empty(self, tensor: TensorProxy, strides: Sequence[int] | None = None) -> Tensor:
        shape = [pyval(size) for size in tensor.shape]
        options = {"dtype": torch_dtype(tensor), "device": devices.to_torch_device(tensor.device)}
        with self._mode:
            return torch.empty(shape, **options) if strides is None else torch.empty_strided(shape, strides, **options)

    def _follow_strides(self, result: TensorProxy, bsym: BoundSymbol) -> None:
        operands = [tensor for tensor in tensor_inputs(bsym) if type(tensor) is TensorProxy]
        if operands and (function := internals.torch_function_of(bsym.sym)):
            examples = {operand.name: self.example(operand) for operand in operands}
            # Fake tensors lack some operations, and have no values for others to read.
            with suppress(RuntimeError, TypeError), self._mode:
                made = _called(function, bsym, examples)[place_among_outputs(result, bsym)]
                self._examples[result.name] = self._empty(result, made.stride())
                return
        # A pointwise prim keeps the order in memory of its first operand of the full size.
        tags = {tag for inner in walk(bsym) for tag in inner.sym.tags or ()}
        alike = (operand for operand in operands if operand.shape == result.shape)
        first = next((tensor for tensor in map(self.example, alike) if 0 not in tensor.stride()), None)
        is_pointwise = tags.isdisjoint(_REARRANGING) and bsym.sym not in (softmax, log_softmax)
        if first is not None and not first.is_contiguous() and is_pointwise:
            with self._mode:
                self._examples[result.name] = torch.empty_like(first, dtype=torch_dtype(result))

    def _candidates(self, bsym: BoundSymbol, result: TensorProxy) -> Iterator[View | None]:
        operands = [tensor for tensor in tensor_inputs(bsym) if type(tensor) is TensorProxy]
        if prims.OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()):  # Thunder runs it without knowing it
            function, place = internals.torch_function_of(bsym.sym), place_among_outputs(result, bsym)
            for base in operands:
                yield self._checked(base, result, bsym, [_step(function, bsym, base, place)], {bsym.sym})
        elif operands and bsym.sym in (*internals.view_symbols, *_SOMETIMES_VIEWS, *_IN_TORCH):
            if (path := _path(bsym, operands[0], result)) is not None:
                steps = [_step(_IN_TORCH[view.sym], view, tensor_inputs(view)[0]) for view in path]
                yield self._checked(operands[0], result, bsym, steps, {view.sym for view in path})
            elif bsym.sym not in _SOMETIMES_VIEWS:
                yield View(operands[0], result, bsym, None)

    def _checked(
        self, base: TensorProxy, result: TensorProxy, bsym: BoundSymbol, steps: list[Any], symbols: set[Any]
    ) -> View | None:
        """Returns a view only if torch makes one."""
        in_torch, example = partial(_through, steps, not is_detached(result)), self.example(base)
        with self._mode:
            made = in_torch(example)
        self._examples.setdefault(result.name, made)
        if made.untyped_storage() is not example.untyped_storage():
            return None
        self._examples[result.name] = made
        is_symbolic = any(isinstance(arg, NumberProxy) for arg in (*base.shape, *bsym.flat_args))
        is_known = symbols <= _FOR_ANY_SIZES if is_symbolic else _AS_STRIDED not in symbols
        return View(base, result, bsym, in_torch if is_known else None, symbols <= _RESHAPES)


def place_among_outputs(result: TensorProxy, bsym: BoundSymbol) -> int:
    return [result.name for result in tensor_outputs(bsym)].index(result.name)


def _path(bsym: BoundSymbol, source: TensorProxy, result: TensorProxy) -> list[BoundSymbol] | None:
    """Finds the steps inside the operation that lead from one tensor to the other, if all are known views."""
    makers = {inner.output.name: inner for inner in reversed([*walk(bsym)]) if inner.sym in _IN_TORCH}
    path: list[BoundSymbol] = []
    while result.name != source.name:
        if (step := makers.get(result.name)) is None:
            return None
        path.insert(0, step)
        result = tensor_inputs(step)[0]
    return path


def _step(function: Callable[..., Any], bsym: BoundSymbol, base: TensorProxy, place: int = 0) -> Callable[..., Tensor]:
    """Makes the call a function of `base` alone. Of other tensors, a view reads only the shape and dtype."""
    return lambda tensor: _called(function, bsym, {base.name: tensor})[place]


def _called(function: Callable[..., Any], bsym: BoundSymbol, tensors: dict[str, Tensor]) -> list[Tensor]:
    def real(value: object) -> Any:
        if isinstance(value, TensorProxy) and value.name in tensors:
            return tensors[value.name]
        if isinstance(value, TensorProxy):
            device = devices.to_torch_device(value.device)
            return torch.empty((), dtype=torch_dtype(value), device=device).expand([*map(pyval, value.shape)])
        if isinstance(value, devices.Device):
            return devices.to_torch_device(value)
        if isinstance(value, dtypes.dtype):
            return dtypes.to_torch_dtype(value)
        return pyval(value) if isinstance(value, NumberProxy) else value

    args, kwargs = tree_map(real, (bsym.args, bsym.kwargs))
    return [result for result in sequencify(function(*args, **kwargs)) if isinstance(result, Tensor)]


def _through(steps: Sequence[Callable[[Tensor], Tensor]], with_gradient: bool, tensor: Tensor) -> Tensor:
    with torch.set_grad_enabled(with_gradient):
        return reduce(lambda made, step: step(made), steps, tensor)
