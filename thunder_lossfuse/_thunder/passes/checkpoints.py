"""Opens a checkpointed function that holds a loss or makes its logits, so that the passes apply inside it.

`thunderfx` leaves such a function as one operation. `thunder.jit` gives the form that is made here.
"""

from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._thunder.operators.losses import LABEL_LOSSES, kl_div, log_softmax, logsumexp
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.sites import walk

_LOSSES = (*LABEL_LOSSES, log_softmax, logsumexp, kl_div)  # a softmax alone is mostly attention


def with_checkpoints_opened(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    flow, logits = Knowledge(bsyms), set[str]()  # and what they are made from, back to the linear layer
    for bsym in reversed(bsyms):
        passes_logits_on = any(each.name in logits and not flow.known(each).is_product for each in tensor_outputs(bsym))
        if bsym.sym in _LOSSES or (passes_logits_on and bsym.sym is not ltorch.checkpoint):
            logits.update(each.name for each in tensor_inputs(bsym)[: 1 + (bsym.sym is kl_div)])
    for bsym in bsyms:
        makes_logits = any(each.name in logits for each in tensor_outputs(bsym))
        is_wanted = bsym.sym is ltorch.checkpoint and (makes_logits or any(b.sym in _LOSSES for b in walk(bsym)))
        yield from with_checkpoints_opened(opened(bsym)) if is_wanted else [bsym]


def opened(checkpoint: BoundSymbol) -> Sequence[BoundSymbol]:
    """Returns the checkpoint's operations, marked so that the backward pass computes their results again."""
    kept = {value.name for value in (*checkpoint.flat_proxy_args, *checkpoint.flat_proxy_outs)}
    for inner in checkpoint.subsymbols:
        for output in tensor_outputs(inner):
            if output.name not in kept:
                output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return checkpoint.subsymbols
