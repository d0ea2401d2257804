"""Several statistics of the same logits, or of the head that makes them.

The operators return each statistic's values and then a handle. With `weights`, the gradient comes through the handle
alone: it stands for the scalar whose derivatives the weights are. Without, it comes through the values.
"""

from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._thunder.backends import choice, chunks, kernels
from thunder_lossfuse._thunder.operators.factory import operator
from thunder_lossfuse._thunder.traces.primitives import Backward, filled
from thunder_lossfuse._thunder.traces.registry import registry


def _traced(*args: Any) -> tuple[tuple[TensorProxy, ...], Backward]:
    """Takes a readout's operands, and then its query."""
    task = kernels.readout_of(query := args[-1], *args[:-1])
    values, backward = chunks.trace(task) if query.operand_dtype else choice.trace(task, stands_alone=True)

    def differentiate(*upstreams: TensorProxy) -> tuple[TensorProxy | None, ...]:
        if query.is_summed:
            return backward(task.weights, upstreams[-1])
        trained = tuple(
            grad for grad, statistic in zip(upstreams, query.statistics, strict=False) if statistic.has_grad
        )
        return backward(trained, None) if trained else ()

    return (*values, filled((), 0.0, values[0], query.dtype)), differentiate


readout, linear_readout = operator(_traced, "readout"), operator(_traced, "linear_readout")


def _copy(total: TensorProxy, handle: TensorProxy) -> TensorProxy:
    return prims.shallow_copy(total)


def _differentiate_tie(total: TensorProxy, handle: TensorProxy) -> TensorProxy:
    result = _copy(total, handle)
    upstream = prims.get_grad(result)
    prims.put_grad(total, upstream)
    prims.put_grad(handle, cast(upstream, handle.dtype))
    return result


# The scalar `total`, whose gradient the handle gets too.
tie = registry.register_operator("lossfuse_tie", meta=_copy)
registry.register_implementation(tie, execution_transform=_copy, grad_transform=_differentiate_tie)
