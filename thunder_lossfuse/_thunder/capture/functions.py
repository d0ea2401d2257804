"""The functions that are caught while Thunder traces.

Thunder's own symbols refuse some of their signatures and misread others, so a call is caught before it becomes one.
"""

import inspect
from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F

from thunder_lossfuse import functional
from thunder_lossfuse._ops import head_calls
from thunder_lossfuse._recognition.signatures import FUNCTIONS, Function
from thunder_lossfuse._thunder import internals

# A method of a traced tensor resolves straight to Thunder's symbol.
TORCH_FUNCTIONS: dict[Callable[..., Any], Function] = FUNCTIONS | {
    internals.stock_softmax: FUNCTIONS[torch.softmax],
    ltorch.log_softmax: FUNCTIONS[torch.log_softmax],
    ltorch.logsumexp: FUNCTIONS[torch.logsumexp],
}
# Each with the function of torch that it ends in. These are caught whether the executor is in the list or not.
OWN_FUNCTIONS: dict[Callable[..., Any], Function] = {
    callee: FUNCTIONS[in_torch]
    for in_torch, own in (
        (F.cross_entropy, (functional.cross_entropy, functional.linear_cross_entropy, functional.log_probs)),
        (F.kl_div, (functional.kl_div, functional.linear_kl_div, functional.linear_js_div)),
        (F.softmax, (functional.softmax,)),
        (F.log_softmax, (functional.log_softmax, head_calls.linear_statistics)),
    )
    for function in own
    for callee in (inspect.unwrap(function), function)  # Dynamo's node calls what is behind the check for shards
}
CAUGHT = TORCH_FUNCTIONS | OWN_FUNCTIONS
