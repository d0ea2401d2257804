"""Where gradients may flow in a trace, before Thunder has differentiated it. Any doubt counts as a gradient."""

from collections.abc import Sequence

from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._thunder.traces.dataflow import DETACH, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.registry import is_operator


def has_effects(bsym: BoundSymbol) -> bool:
    return prims.OpTags.DONT_DCE in (bsym.sym.tags or ())


def differentiable_outputs(bsym: BoundSymbol) -> list[TensorProxy]:
    outputs = [] if bsym.sym in DETACH else tensor_outputs(bsym)
    return [each for each in outputs if dtypes.is_inexact_dtype(each.dtype) and not is_detached(each)]


class Gradients:
    def __init__(self, bsyms: Sequence[BoundSymbol], inputs: Sequence[object]) -> None:
        self._trained = {each.name for each in inputs if isinstance(each, TensorProxy) and each.requires_grad}
        for bsym in bsyms:
            if any(map(self.is_trained, tensor_inputs(bsym))):
                self._trained.update(each.name for each in differentiable_outputs(bsym))
        self._reached: set[str] = set()
        for bsym in reversed(bsyms):
            if self.flows_through(bsym):
                self._reached.update(each.name for each in tensor_inputs(bsym))

    def is_trained(self, tensor: TensorProxy) -> bool:
        """Whether it depends on an input that needs a gradient."""
        return tensor.name in self._trained

    def is_reached(self, tensor: TensorProxy) -> bool:
        """Whether a gradient from the trace's results arrives at it."""
        return tensor.name in self._reached and dtypes.is_inexact_dtype(tensor.dtype) and not is_detached(tensor)

    def flows_through(self, bsym: BoundSymbol) -> bool:
        return has_effects(bsym) or any(each.name in self._reached for each in differentiable_outputs(bsym))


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
