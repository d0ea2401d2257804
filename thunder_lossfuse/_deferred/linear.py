"""`deferred_linear`: the stand-in for a head that `defer_logits` cannot see into, or that is no module."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._deferred.products import GRAPH_BREAK, Product
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._ops import checks
from thunder_lossfuse._platform import torch_internals

# By the line of the call, as a weight may be new in each step, and by whether it permits 8 bits.
logs: dict[tuple[str, bool], StepLog] = {}
is_on = True  # `compare` switches it off for eager's turns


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
    if is_traced or not is_on:
        return F.linear(input, weight, bias)
    return _deferred(input, weight, bias, memory_budget, grad_precision)


@torch.compiler.disable(reason=GRAPH_BREAK)
def _deferred(
    input: Tensor, weight: Tensor, bias: Tensor | None, memory_budget: object, grad_precision: object
) -> Tensor:
    checks.check_tensors("deferred_linear", input, weight, *checks.given(bias))
    budget, permits_fp8 = checks.checked_budget(memory_budget), checks.permits_fp8(grad_precision)
    key = torch_internals.callers_line(), permits_fp8
    log = logs.get(key) or logs.setdefault(key, StepLog(permits_fp8))
    product = Product(input, weight, bias, log, budget, torch.is_grad_enabled())
    with torch_internals.unseen_by_checkpoints():
        result = product.deferred()
    return product.in_eager(F.linear(input, weight, bias)) if result is None else result
