"""Opens a checkpointed function that holds a loss or makes its logits, so that patterns apply inside it.

`thunderfx` leaves such a function as one operation. `thunder.jit` gives the form that is made here.
"""

from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns.absorb import LABEL_LOSSES
from thunder_lossfuse._patterns.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._patterns.heads import as_head
from thunder_lossfuse._rules import kl_div, softmax
from thunder_lossfuse._sites import walk

_LOSSES = (*LABEL_LOSSES, softmax.log_softmax, softmax.logsumexp, kl_div.kl_div)  # a softmax alone is mostly attention


def with_checkpoints_opened(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    logits: set[str] = set()  # and what they are made from, back to the linear layer
    for bsym in reversed(bsyms):
        makes_logits = any(each.name in logits for each in tensor_outputs(bsym))
        if bsym.sym in _LOSSES or (makes_logits and bsym.sym is not ltorch.checkpoint and not as_head(bsym)):
            logits.update(each.name for each in tensor_inputs(bsym)[: 1 + (bsym.sym is kl_div.kl_div)])
    for bsym in bsyms:
        makes_logits = any(each.name in logits for each in tensor_outputs(bsym))
        is_wanted = bsym.sym is ltorch.checkpoint and (makes_logits or any(b.sym in _LOSSES for b in walk(bsym)))
        yield from with_checkpoints_opened(opened(bsym)) if is_wanted else [bsym]


def opened(checkpoint: BoundSymbol) -> Sequence[BoundSymbol]:
    """Its operations, whose results the backward pass computes again."""
    kept = {value.name for value in (*checkpoint.flat_proxy_args, *checkpoint.flat_proxy_outs)}
    for inner in checkpoint.subsymbols:
        for output in tensor_outputs(inner):
            if output.name not in kept:
                output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return checkpoint.subsymbols
