"""Several readers of the same logits, or of the linear layer that makes them.

The operators return each reader's values and then a handle. With `weights`, the gradient comes through the handle
alone: it stands for the scalar whose derivatives the weights are. Without, it comes through the values.
"""

from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice, linear
from thunder_lossfuse._backends.primitives import Backward, filled
from thunder_lossfuse._core.heads import Vectors, projections, readout_task
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._registry import registry
from thunder_lossfuse._rules.operators import operator
from thunder_lossfuse._tasks import Readout


def _with_handle(task: Readout, values: Vectors, backward: Backward) -> tuple[Vectors, Backward]:
    def differentiate(*upstreams: TensorProxy) -> tuple[TensorProxy | None, ...]:
        if task.sums:
            return backward(task.weights, upstreams[-1])
        trained = tuple(each for each, reader in zip(upstreams, task.readers, strict=False) if reader.has_gradient)
        return backward(trained, None) if trained else ()

    return (*values, filled((), 0.0, values[0], task.dtype)), differentiate


@operator
def readout(scores: TensorProxy, other: tuple[TensorProxy, ...], *rest: Any) -> tuple[Vectors, Backward]:
    task = readout_task(scores, next(iter(other), None), *rest)
    return _with_handle(task, *choice.trace(task, stands_alone=True))


@operator
def linear_readout(
    hidden: TensorProxy, weight: TensorProxy, bias: TensorProxy | None, other: tuple[Any, ...], *rest: Any
) -> tuple[Vectors, Backward]:
    uses_kernels = choice.chunks_take_kernels(hidden.device)
    task = readout_task(*projections((hidden, weight, bias), other, rest[-1], uses_kernels), *rest)
    return _with_handle(task, *linear.trace(task))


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
