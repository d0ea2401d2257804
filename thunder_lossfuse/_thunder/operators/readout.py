"""Several statistics of the same logits, or of the head that makes them.

The operators return each statistic's values and then a handle. With `weights`, the gradient comes through the handle
alone: it stands for the scalar whose derivatives the weights are. Without, it comes through the values.
"""

from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.losses import Vectors, readout_task, student_and_teacher
from thunder_lossfuse._core.tasks import Readout
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._thunder.backends import choice, chunks
from thunder_lossfuse._thunder.operators.factory import operator
from thunder_lossfuse._thunder.traces.primitives import Backward, filled
from thunder_lossfuse._thunder.traces.registry import registry


def _with_handle(task: Readout, values: Vectors, backward: Backward) -> tuple[Vectors, Backward]:
    def differentiate(*upstreams: TensorProxy) -> tuple[TensorProxy | None, ...]:
        if task.sums:
            return backward(task.weights, upstreams[-1])
        trained = tuple(upstreams[place] for place, each in enumerate(task.statistics) if each.has_gradient)
        return backward(trained, None) if trained else ()

    return (*values, filled((), 0.0, values[0], task.dtype)), differentiate


@operator
def readout(logits: TensorProxy, teacher: tuple[TensorProxy, ...], *rest: Any) -> tuple[Vectors, Backward]:
    task = readout_task(logits, next(iter(teacher), None), *rest)
    return _with_handle(task, *choice.trace(task, stands_alone=True))


@operator
def linear_readout(*args: Any) -> tuple[Vectors, Backward]:
    """Takes a head's five operands in the place of the logits."""
    operands, (teacher, *rest), uses_kernels = args[:5], args[5:], choice.chunks_take_kernels(args[0].device)
    task = readout_task(*student_and_teacher(operands, teacher, rest[-1], uses_kernels), *rest)
    return _with_handle(task, *chunks.trace(task))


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
