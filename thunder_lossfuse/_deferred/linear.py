"""`deferred_linear`: the stand-in for a head that `defer_logits` cannot see into, or that is no module."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._deferred.products import GRAPH_BREAK, Product
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._ops import checks
from thunder_lossfuse._platform import torch_internals

logs: dict[
    tuple[str, bool], StepLog
] = {}  # by the line of the call and its precision, as a weight may be new in each step


def deferred_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
) -> Tensor:
    """`F.linear`, whose result stands for the logits as under `defer_logits`. Under Thunder it is `F.linear`.

    Args:
        weight: of shape (V, H). It may be a DTensor that is sharded over V, beside a replicated one as `input`.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
        grad_precision: as for `defer_logits`.
    """
    if torch.compiler.is_dynamo_compiling():
        is_traced = torch_internals.is_compiling_one_graph()
    else:
        is_traced = not torch_internals.is_real(input)
    return F.linear(input, weight, bias) if is_traced else _deferred(input, weight, bias, memory_budget, grad_precision)


@torch.compiler.disable(reason=GRAPH_BREAK)
def _deferred(
    input: Tensor, weight: Tensor, bias: Tensor | None, memory_budget: object, grad_precision: object
) -> Tensor:
    checks.check_tensors("deferred_linear", input, weight, *checks.given(bias))
    budget, key = (
        checks.checked_budget(memory_budget),
        (torch_internals.callers_line(), checks.permits_fp8(grad_precision)),
    )
    log = logs.get(key) or logs.setdefault(key, StepLog(permits_fp8=key[1]))
    product = Product(input, weight, bias, log, budget, torch.is_grad_enabled())
    with torch_internals.unseen_by_checkpoints():
        result = product.deferred()
    return product.in_eager(F.linear(input, weight, bias)) if result is None else result
