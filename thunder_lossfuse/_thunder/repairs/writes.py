"""Turns a trace's writes in place into operations that return new tensors.

Thunder really overwrites the tensor, even if its backward pass needs the old values, and it passes no gradient through
a write to a view. Without writes, the passes also fuse `logits /= t` as they do `logits / t`.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.core.utils import sequencify
from torch import Tensor

from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.repairs.views import View, Views, place_among_outputs
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import opened, recorded
from thunder_lossfuse._thunder.traces.primitives import detached
from thunder_lossfuse._thunder.traces.registry import opaque, pass_through
from thunder_lossfuse._thunder.traces.sites import walk

_ViewInTorch = Callable[[Tensor], Tensor]
_WITH_RUNNING_STATISTICS = (ltorch.batch_norm, ltorch.instance_norm)  # autograd does not see their writes


class UnsupportedWriteError(NotImplementedError):
    def __init__(self, write: BoundSymbol, cause: str) -> None:
        super().__init__(cause)
        self.write = write


class TensorValues:
    """A write gives its target and each base up to the root a new value. Other views are made again when read."""

    def __init__(self, views: Views) -> None:
        self.views = views
        self._same: dict[str, TensorProxy] = {}  # a write returns its target
        self._values: dict[str, TensorProxy] = {}
        self._writes: Counter[str] = Counter()  # to each root
        self._seen: dict[str, int] = {}  # the writes that each tensor's value includes
        self._with_new_gradient: set[str] = set()  # the tensors whose writes autograd sees

    def identify(self, tensor: TensorProxy, other: TensorProxy) -> None:
        self._same[tensor.name] = self.tensor(other)

    def tensor(self, tensor: TensorProxy) -> TensorProxy:
        return self._same.get(tensor.name, tensor)

    def add(self, bsym: BoundSymbol, follow_strides: bool = True) -> None:
        """Records an operation that writes nothing."""
        names = {variableify(arg): self.tensor(arg) for arg in bsym.flat_proxy_args if arg.name in self._same}
        self.views.add(bsym.from_bsym_swap_proxies(names, skip_output=True), follow_strides)
        for result in tensor_outputs(bsym) if self._writes else ():
            self._seen.setdefault(result.name, self._writes[self.views.root(result).name])

    def keep_original(self, tensor: TensorProxy) -> None:
        """Copies an input that is overwritten after the trace, since the backward pass may still need it."""
        copy = self._values[tensor.name] = _snapshot(tensor)
        if not tensor.requires_grad:
            copy.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)

    def make_reshape_of(self, tensor: TensorProxy, base: TensorProxy) -> None:
        """Records that two inputs hold the same elements."""
        view = ltorch.reshape(base, tuple(tensor.shape))
        self.add(get_tracectx().peek_scope().pop())
        self.identify(tensor, view)
        self._seen[view.name] = -1  # so that it is made from the base's copy

    def is_written(self, root: TensorProxy) -> bool:
        return bool(self._writes[root.name])

    def has_new_gradient(self, tensor: TensorProxy) -> bool:
        return tensor.name in self._with_new_gradient

    def read(self, tensor: TensorProxy) -> TensorProxy:
        tensor = self.tensor(tensor)
        if not self._values:
            return tensor
        known, view = self._values.get(tensor.name, tensor), self.views.of(tensor)
        writes = self._writes[self.views.root(tensor).name]
        if view is None or self._seen.get(tensor.name, 0) == writes:
            return known
        value = _made_again(view, self.read(view.base))
        if view.is_detach and tensor.name in self._with_new_gradient:
            value = _with_gradient_of(known, value)
        self._values[tensor.name], self._seen[tensor.name] = value, writes
        return value

    def write(self, target: TensorProxy, value: TensorProxy, with_gradient: bool, bsym: BoundSymbol) -> None:
        target = self.tensor(target)
        root, chain = self.views.root(target), self.views.chain(target)
        old = {tensor.name: self.read(tensor) for tensor in (root, *(view.result for view in chain))}
        self._writes[root.name] += 1
        for view in (*chain[::-1], None):
            tensor = root if view is None else view.result
            value = self._laid_out(value, tensor)
            if with_gradient:
                self._with_new_gradient.add(tensor.name)
            else:
                value = _with_gradient_of(old[tensor.name], value)
            self._values[tensor.name], self._seen[tensor.name] = value, self._writes[root.name]
            if view is not None:
                value = _base_with(view, old[view.base.name], value, bsym)
                with_gradient = with_gradient and not view.is_detach

    def _laid_out(self, value: TensorProxy, like: TensorProxy) -> TensorProxy:
        """Gives the value eager's order in memory, on which a later `view` may rely."""
        example = self.views.example(like)
        order = [*range(value.ndim)] if example.is_contiguous() else [*example.dim_order()]
        if order == sorted(order):
            return ltorch.contiguous(value) if value.ndim > 1 else value
        return prims.stride_order(value, tuple(map(order[::-1].index, range(value.ndim))))


def _base_with(view: View, base: TensorProxy, part: TensorProxy, write: BoundSymbol) -> TensorProxy:
    if view.is_reshape:
        return ltorch.reshape(part, tuple(base.shape))
    if view.bsym.sym is ltorch.getitem:
        return ltorch.setitem(base, view.bsym.args[1], part)
    if view.in_torch is not None:
        return _with_part(base, part, view.in_torch)
    return _unknown(base, UnsupportedWriteError(write, f"the operand of its {view.bsym.sym.name} is used afterwards"))


def raise_if_unknown(needed: Sequence[BoundSymbol]) -> None:
    """A write through a view that cannot be followed is harmless if nothing reads the view's base again."""
    for bsym in needed:
        if bsym.sym is _unknown:
            raise bsym.args[1]


def _made_again(view: View, base: TensorProxy) -> TensorProxy:
    call = view.bsym.from_bsym_swap_proxies({variableify(view.base): base}, skip_output=True, skip_subsymbols=True)
    results = [result for result in sequencify(call.sym(*call.args, **call.kwargs)) if isinstance(result, TensorProxy)]
    result = results[place_among_outputs(view.result, view.bsym)]
    return detached(result) if is_detached(view.result) else result


def _with_gradient_of(old: TensorProxy, new: TensorProxy) -> TensorProxy:
    """Autograd does not see a write under `no_grad`, so the gradient goes to the old value's history."""
    return _replaced(old, new) if dtypes.is_inexact_dtype(old.dtype) and not is_detached(old) else detached(new)


def _differentiate_replaced(old: TensorProxy, new: TensorProxy) -> TensorProxy:
    result = _replaced(old, new)
    prims.put_grad(old, prims.get_grad(result))
    return result


def _copy_with_part(base: Tensor, part: Tensor | None, in_torch: _ViewInTorch) -> Tensor:
    """A `part` of None stands for zeros."""
    whole = base.detach().clone(memory_format=torch.contiguous_format)
    in_torch(whole)[...] = 0 if part is None else part.detach()
    return whole


def _differentiate_with_part(base: TensorProxy, part: TensorProxy, in_torch: _ViewInTorch) -> TensorProxy:
    result = _with_part(base, part, in_torch)
    grad_output = prims.get_grad(result)
    prims.put_grad(base, _with_part(grad_output, None, in_torch))
    prims.put_grad(part, _part_of(grad_output, tuple(part.shape), in_torch))
    return result


# Opaque, because nvFuser would see through a clone and save the original after all.
_snapshot = pass_through("lossfuse_snapshot", torch.clone)
_unknown = pass_through("lossfuse_unknown", NotImplemented)
_replaced = opaque(
    "lossfuse_replaced", lambda old, new: TensorProxy(like=new), lambda old, new: new, _differentiate_replaced
)
_with_part = opaque(
    "lossfuse_with_part", lambda base, *_: TensorProxy(like=base), _copy_with_part, _differentiate_with_part
)
_part_of = opaque(
    "lossfuse_part_of",
    lambda whole, shape, in_torch: TensorProxy(like=whole, shape=shape),
    lambda whole, shape, in_torch: in_torch(whole.contiguous()),
)


def _writes(bsym: BoundSymbol) -> bool:
    return any(inner.sym is prims.copy_ or _flagged_arguments(inner) for inner in walk(bsym))


def target_of(bsym: BoundSymbol) -> TensorProxy | None:
    """Returns the tensor that an opened operation writes to, if any."""
    if bsym.sym is prims.copy_:
        return bsym.args[1]
    return tensor_inputs(bsym)[0] if bsym.sym is ltorch.copy_ or _flagged_arguments(bsym) else None


def _flagged_arguments(bsym: BoundSymbol) -> inspect.BoundArguments | None:
    """Binds the arguments of a call with `inplace=True` that Thunder runs without knowing that it writes."""
    if not any(arg is True for arg in bsym.flat_args) or any(inner.sym is prims.copy_ for inner in walk(bsym)):
        return None
    is_unknown = prims.OpTags.AUTO_REGISTERED in (bsym.sym.tags or ())
    function = internals.torch_function_of(bsym.sym) if is_unknown else bsym.sym.meta
    if not inspect.isfunction(function) or "inplace" not in (signature := inspect.signature(function)).parameters:
        return None
    bound = signature.bind(*bsym.args, **bsym.kwargs)
    return bound if bound.arguments.get("inplace") else None


def with_writes_opened(bsyms: Sequence[BoundSymbol], with_gradient: bool = True) -> Iterator[BoundSymbol]:
    """Replaces each operation that holds a write with its parts, so that each write stands alone."""
    for bsym in bsyms:
        if bsym.sym is prims.copy_ and not with_gradient:
            yield bsym.from_bsym(kwargs={"grad_enabled": False})
        elif bsym.sym.is_prim or bsym.sym is ltorch.copy_ or _flagged_arguments(bsym) or not _writes(bsym):
            yield bsym
        else:
            is_recomputed = any(ProxyTag.RECOMPUTE_IN_BACKWARD in result.tags for result in tensor_outputs(bsym))
            inner = opened(bsym) if is_recomputed or bsym.sym is ltorch.checkpoint else bsym.subsymbols
            yield from with_writes_opened(inner, with_gradient and bsym.sym not in _WITH_RUNNING_STATISTICS)


def without_write(bsym: BoundSymbol, memory: TensorValues, trace: TraceCtx) -> list[BoundSymbol]:
    """Returns what stands for one of the opened operations."""
    with recorded(trace, like=bsym) as added:
        operands = tensor_inputs(bsym)
        values = {
            variableify(operand): value for operand in operands if (value := memory.read(operand)).name != operand.name
        }
        call = bsym.from_bsym_swap_proxies(values, skip_output=True)
        if (target := target_of(bsym)) is None:
            memory.add(bsym)
        else:
            modes = [inner.kwargs["grad_enabled"] for inner in walk(bsym) if inner.sym is prims.copy_]
            memory.write(target, _written_value(call, target), all(modes) and not is_detached(bsym.output), bsym)
            memory.identify(bsym.output, target)
    return [*added, call] if target is None else added


def _written_value(write: BoundSymbol, target: TensorProxy) -> TensorProxy:
    if bound := _flagged_arguments(write):
        bound.arguments["inplace"] = False
        return write.sym(*bound.args, **bound.kwargs)
    if write.sym is ltorch.copy_:  # its source is another tensor of the program, with memory of its own
        return prims.clone(clang.expand(ltorch.to(write.args[1], target.device, target.dtype), target.shape))
    if (value := write.args[0]).ndim != target.ndim:  # Thunder checks no shape against a scalar on the CPU
        raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the broadcast shape {[*value.shape]}")
    return value
