"""Who makes and reads each tensor of a trace, and where gradients may flow. Any doubt counts as a gradient.

The repairs have removed all writes in place.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.traces.registry import is_operator

DETACH = frozenset(internals.torch_to_thunder[function] for function in (torch.detach, torch.Tensor.detach))


def tensor_inputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [value for value in bsym.flat_proxy_args if isinstance(value, TensorProxy)]


def tensor_outputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [value for value in bsym.flat_proxy_outs if isinstance(value, TensorProxy)]


class Dataflow:
    """An index over operations in program order, kept current as `replace` edits them."""

    def __init__(self, bsyms: Sequence[BoundSymbol]) -> None:
        # A rewrite puts several operations in one slot, so that positions never change.
        self._slots: list[list[BoundSymbol]] = [[] for _ in bsyms]
        self._producers: dict[str, tuple[int, BoundSymbol]] = {}
        self._consumers: dict[str, list[tuple[int, BoundSymbol]]] = defaultdict(list)
        for position, bsym in enumerate(bsyms):
            self.replace(position, [bsym])

    def operations(self) -> list[BoundSymbol]:
        return [bsym for slot in self._slots for bsym in slot]

    def replace(self, position: int, bsyms: Sequence[BoundSymbol]) -> None:
        for old in self._slots[position]:
            for tensor in tensor_inputs(old):
                self._consumers[tensor.name] = [entry for entry in self._consumers[tensor.name] if entry[1] is not old]
        self._slots[position] = list(bsyms)
        for bsym in bsyms:
            self._index(position, bsym)

    def producer(self, tensor: TensorProxy) -> BoundSymbol | None:
        return self._producers[tensor.name][1] if tensor.name in self._producers else None

    def position(self, tensor: TensorProxy) -> int:
        return self._producers[tensor.name][0]

    def consumers(self, tensor: TensorProxy) -> list[BoundSymbol]:
        return [consumer for _, consumer in self._consumers[tensor.name]]

    def has_one_consumer(self, tensor: TensorProxy) -> bool:
        return len(self._consumers[tensor.name]) == 1

    def is_returned(self, tensor: TensorProxy) -> bool:
        return any(consumer.sym is prims.python_return for consumer in self.consumers(tensor))

    def _index(self, position: int, bsym: BoundSymbol) -> None:
        if bsym.sym is prims.shape:
            return
        for tensor in tensor_inputs(bsym):
            self._consumers[tensor.name].append((position, bsym))
        for tensor in tensor_outputs(bsym):
            self._producers[tensor.name] = (position, bsym)


def has_effects(bsym: BoundSymbol) -> bool:
    return prims.OpTags.DONT_DCE in (bsym.sym.tags or ())


def differentiable_outputs(bsym: BoundSymbol) -> list[TensorProxy]:
    outputs = [] if bsym.sym in DETACH else tensor_outputs(bsym)
    return [result for result in outputs if dtypes.is_inexact_dtype(result.dtype) and not is_detached(result)]


class Gradients:
    def __init__(self, bsyms: Sequence[BoundSymbol], inputs: Sequence[object]) -> None:
        self._trained = {arg.name for arg in inputs if isinstance(arg, TensorProxy) and arg.requires_grad}
        for bsym in bsyms:
            if any(map(self.is_trained, tensor_inputs(bsym))):
                self._trained.update(result.name for result in differentiable_outputs(bsym))
        self._reached: set[str] = set()
        for bsym in reversed(bsyms):
            if self.flows_through(bsym):
                self._reached.update(tensor.name for tensor in tensor_inputs(bsym))

    def is_trained(self, tensor: TensorProxy) -> bool:
        """Whether it depends on an input that needs a gradient."""
        return tensor.name in self._trained

    def is_reached(self, tensor: TensorProxy) -> bool:
        """Whether a gradient from the trace's results arrives at it."""
        return tensor.name in self._reached and dtypes.is_inexact_dtype(tensor.dtype) and not is_detached(tensor)

    def flows_through(self, bsym: BoundSymbol) -> bool:
        return has_effects(bsym) or any(result.name in self._reached for result in differentiable_outputs(bsym))


def stop_gradients_at_detach(bsyms: Sequence[BoundSymbol]) -> None:
    """Thunder differentiates `detach` to zeros at run time, so a loss near one would compute a gradient for nothing."""
    before_a_loss, after_a_loss = (bsyms[::-1], tensor_outputs, tensor_inputs), (bsyms, tensor_inputs, tensor_outputs)
    for ordered, near_side, far_side in (before_a_loss, after_a_loss):
        reached: set[str] = set()
        for bsym in ordered:
            if is_operator(bsym.sym) or any(tensor.name in reached for tensor in near_side(bsym)):
                reached.update(tensor.name for tensor in far_side(bsym))
                if bsym.sym in DETACH:
                    bsym.output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
