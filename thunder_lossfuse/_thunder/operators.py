"""The operators that stand for losses in a trace. Each turns its options into a task, and hands that to a back end."""

from collections.abc import Callable
from typing import Any, NoReturn

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import get_tracectx
from thunder.core.utils import sequencify

from thunder_lossfuse._core.query import Query
from thunder_lossfuse._core.tasks import (
    ClassOptions,
    CrossEntropy,
    DivergenceOptions,
    Form,
    Softmax,
    SoftmaxOptions,
    class_task,
    divergence_task,
    label_task,
    soft_task,
)
from thunder_lossfuse._core.tensors import Tensor, cast, checked, compute_dtype, not_recomputed
from thunder_lossfuse._thunder.backends import choice, chunks, kernels
from thunder_lossfuse._thunder.decomposition.cross_entropy import over_log_probabilities
from thunder_lossfuse._thunder.traces.primitives import Backward, filled
from thunder_lossfuse._thunder.traces.registry import OPERATORS, nvfuser_runs_on, opaque, registry

Rule = Callable[..., tuple[Any, Backward]]


def operator(rule: Rule, name: str = "") -> Symbol:
    """Registers `rule(*tensors, options) -> (result, backward)` as `lossfuse_<name>`, by default the rule's own.

    The symbol is a prim, so no other executor looks inside and Thunder never differentiates the forward formula.
    """
    in_prims = langctx(Languages.CLANG)  # makes `a * b` emit a prim

    def meta(*args: object) -> Any:
        trace = get_tracectx()
        trace.push_scope([])  # inside a prim, Thunder lets only prims be called
        try:
            return in_prims(rule)(*args)[0]
        finally:
            trace.pop_scope()

    def execute(*args: object) -> Any:
        return tree_map(_with_eager_layout, in_prims(rule)(*args)[0])

    def differentiate(*args: Any) -> Any:
        result, backward = in_prims(rule)(*args)
        result = tree_map(_with_eager_layout, result)
        gradients = in_prims(backward)(*map(prims.get_grad, sequencify(result)))
        for given, found in zip(args, gradients, strict=False):
            for operand, gradient in zip(given, found, strict=True) if type(found) is tuple else [(given, found)]:
                if gradient is not None:
                    prims.put_grad(operand, gradient)
        return result

    symbol = registry.register_operator(f"lossfuse_{name or rule.__name__}", meta=meta, fn=execute)
    registry.register_implementation(symbol, execution_transform=execute, grad_transform=differentiate)
    OPERATORS[name or rule.__name__] = symbol
    return symbol


def _with_eager_layout(result: TensorProxy) -> TensorProxy:
    # torch's pointwise ops keep a transposed input's strides, and a later `view` would fail on them.
    if result.ndim < 2 or nvfuser_runs_on(result.device):
        return result
    return ltorch.contiguous(result)


def traced_label_task(
    logits: Tensor, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions, uses_kernels: bool = False
) -> CrossEntropy:
    labels = checked(cast(target, torch.int64), logits.shape[options.dim], options.ignore_index)
    # Where nvFuser has other work on the labels, that region does the rest too.
    if not uses_kernels or weight is not None or (nvfuser_runs_on(logits.device) and not options.labels_stand_alone):
        return label_task(logits, not_recomputed(labels), weight, options)
    valid = _is_valid(labels, options.ignore_index, compute_dtype(options.dtype))
    count = _total(valid) if options.reduction == "mean" else None
    return class_task(logits, options, count, label=labels, valid=valid)


# Opaque, because the host runs these two faster than an nvFuser region of their own. Ones and zeros spare a cast.
_is_valid = opaque(
    "lossfuse_is_valid",
    lambda labels, ignore_index, dtype: TensorProxy(like=labels, dtype=dtypes.to_dtype(dtype)),
    lambda labels, ignore_index, dtype: torch.ne(labels, ignore_index, out=torch.empty_like(labels, dtype=dtype)),
)
_total = opaque("lossfuse_total", lambda values: TensorProxy(like=values, shape=()), torch.sum)


def _refuse_weight_gradient(weight: TensorProxy, grad_output: TensorProxy) -> NoReturn:
    raise RuntimeError(
        "A loss over class labels is not differentiable with respect to argument 'weight'. "
        "This input cannot have requires_grad True."
    )


# Thunder does not know whether an intermediate needs a gradient until it has removed the unused ones. This
# placeholder is removed with them, and raises eager's error if it is left.
_weight_gradient = registry.register_operator(
    "lossfuse_weight_gradient", meta=lambda weight, grad_output: TensorProxy(like=weight)
)
registry.register_implementation(_weight_gradient, execution_transform=_refuse_weight_gradient)


def weight_gradient(weight: TensorProxy | None, grad_output: TensorProxy) -> TensorProxy | None:
    return None if weight is None else _weight_gradient(weight, grad_output)


@operator
def cross_entropy(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    task = traced_label_task(
        logits, target, weight, options, choice.takes_kernels(class_task(logits, options, None), options.stands_alone)
    )
    result, backward = choice.trace(task, options.stands_alone)
    return result, lambda grad_output: (*backward(grad_output), None, weight_gradient(weight, grad_output))


@operator
def soft_cross_entropy(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    return choice.trace(soft_task(logits, target, weight, options), options.stands_alone)


@operator
def nll_loss(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    result, backward = over_log_probabilities(traced_label_task(logits, target, weight, options))
    return result, lambda grad_output: (*backward(grad_output), None, weight_gradient(weight, grad_output))


@operator
def linear_cross_entropy(
    head: tuple[TensorProxy | None, ...], target: TensorProxy, weight: TensorProxy | None, query: Query
) -> tuple[TensorProxy, Backward]:
    readout = kernels.readout_of(query, head, class_weights=weight)
    assert query.loss
    labels = checked(cast(target, torch.int64), readout.logits.shape[-1], query.loss.ignore_index)
    result, backward = chunks.trace(readout._replace(labels=(not_recomputed(labels),)))
    return result, lambda grad_output: (*backward((), grad_output), None, weight_gradient(weight, grad_output))


@operator
def kl_div(input: TensorProxy, target: TensorProxy, options: DivergenceOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(divergence_task(input, target, options), options.stands_alone)


def _of_form(form: Form, logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(Softmax(logits, options.dims, options.dtype, form, options.scaling), options.stands_alone)


@operator
def softmax(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("softmax", logits, options)


@operator
def log_softmax(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("log_softmax", logits, options)


@operator
def logsumexp(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("logsumexp", logits, options)


LABEL_LOSSES = (cross_entropy, nll_loss)


def has_a_result_for_each_class(loss: BoundSymbol) -> bool:
    return loss.sym in (softmax, log_softmax) or (loss.sym is kl_div and loss.args[-1].reduction == "none")


def _traced(*args: Any) -> tuple[tuple[TensorProxy, ...], Backward]:
    """Takes a readout's operands, and then its query. Returns each statistic's values, and then a handle.

    With `weights`, the gradient comes through the handle alone: it stands for the scalar whose derivatives the weights
    are. Without, it comes through the values.
    """
    task = kernels.readout_of(query := args[-1], *args[:-1])
    values, backward = chunks.trace(task) if query.operand_dtype else choice.trace(task, stands_alone=True)

    def differentiate(*grad_outputs: TensorProxy) -> tuple[TensorProxy | None, ...]:
        if query.is_summed:
            return backward(task.weights, grad_outputs[-1])
        trained = tuple(
            grad for grad, statistic in zip(grad_outputs, query.statistics, strict=False) if statistic.has_grad
        )
        return backward(trained, None) if trained else ()

    return (*values, filled((), 0.0, values[0], query.dtype)), differentiate


readout, linear_readout = operator(_traced, "readout"), operator(_traced, "linear_readout")


def _copy(total: TensorProxy, handle: TensorProxy) -> TensorProxy:
    return prims.shallow_copy(total)


def _differentiate_tie(total: TensorProxy, handle: TensorProxy) -> TensorProxy:
    result = _copy(total, handle)
    grad_output = prims.get_grad(result)
    prims.put_grad(total, grad_output)
    prims.put_grad(handle, cast(grad_output, handle.dtype))
    return result


# The scalar `total`, whose gradient the handle gets too.
tie = registry.register_operator("lossfuse_tie", meta=_copy)
registry.register_implementation(tie, execution_transform=_copy, grad_transform=_differentiate_tie)
