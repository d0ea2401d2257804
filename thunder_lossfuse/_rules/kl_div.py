"""KL divergence Σ p·(log p - log q), from log-probabilities or straight from logits."""

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._core.divergence import divergence_task
from thunder_lossfuse._core.options import DivergenceOptions
from thunder_lossfuse._rules.operators import operator


@operator
def kl_div(input: TensorProxy, target: TensorProxy, options: DivergenceOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(divergence_task(input, target, options), options.stands_alone)
