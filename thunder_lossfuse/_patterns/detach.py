"""Marks what is detached near a loss.

Thunder differentiates `detach` to zeros at run time, so a loss would compute a gradient just for that.
"""

from collections.abc import Sequence

from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._patterns.steps import DETACH
from thunder_lossfuse._rules.operators import is_operator


def stop_gradients_at_detach(bsyms: Sequence[BoundSymbol]) -> None:
    before_a_loss, after_a_loss = (bsyms[::-1], tensor_outputs, tensor_inputs), (bsyms, tensor_inputs, tensor_outputs)
    for ordered, near_side, far_side in (before_a_loss, after_a_loss):
        reached: set[str] = set()
        for bsym in ordered:
            if is_operator(bsym.sym) or any(tensor.name in reached for tensor in near_side(bsym)):
                reached.update(tensor.name for tensor in far_side(bsym))
                if bsym.sym in DETACH:
                    bsym.output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
