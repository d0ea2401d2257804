"""Recognises the operations that turn logits into a few numbers for each row, or into a sum of such numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends.primitives import sum_over
from thunder_lossfuse._core.class_losses import from_log_probabilities, soft_task
from thunder_lossfuse._core.divergence import divergence_task
from thunder_lossfuse._core.tensors import are_static, cast, sum_all, where
from thunder_lossfuse._patterns.dataflow import tensor_inputs
from thunder_lossfuse._patterns.readouts import terms
from thunder_lossfuse._patterns.readouts.logits import Logits, Tracer, is_matrix
from thunder_lossfuse._patterns.readouts.terms import Terms, Value
from thunder_lossfuse._patterns.steps import is_detached
from thunder_lossfuse._rules import cross_entropy, kl_div, softmax
from thunder_lossfuse._rules.labels import checked_on_cpu, traced_label_task
from thunder_lossfuse._sites import walk
from thunder_lossfuse._tasks import Statistic

_MOST_CLASSES_FOR_ARGMAX = 2**24  # the index is kept among the statistics, as a float

Finish = Callable[[Sequence[TensorProxy]], TensorProxy]


@dataclass(frozen=True)
class Begun:
    """What a use traces before the readout, in the rows of its own operand."""

    finish: Finish  # traces its result from its values, in any shape and dtype
    label: TensorProxy | None = None
    live: TensorProxy | None = None


@dataclass(frozen=True, eq=False)
class Use:
    name: str  # for `explain`
    bsym: BoundSymbol
    result: TensorProxy
    values: tuple[Value, ...]
    begin: Callable[[], Begun]
    constants: tuple[TensorProxy, ...] = ()  # its other operands
    own_path: tuple[TensorProxy, ...] = ()
    class_weights: TensorProxy | None = None

    @property
    def sides(self) -> list[Logits]:
        return [side for value in self.values for side in value.sides]

    @property
    def path(self) -> list[TensorProxy]:
        return [*self.own_path, *(tensor for side in self.sides for tensor in side.path)]


def as_use(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    parse = _PARSERS.get(bsym.sym)
    if parse is None or not is_matrix(next(iter(tensor_inputs(bsym)), None)):
        return None
    use = parse(bsym, tracer)
    if use is None:
        return None
    device = use.result.device
    if any(type(each) is not TensorProxy or (each.ndim and each.device != device) for each in use.constants):
        return None
    return use


def _prim_in(bsym: BoundSymbol, *symbols: object) -> BoundSymbol | None:
    found = [inner for inner in walk(bsym) if inner.sym in symbols]
    return found[0] if len(found) == 1 else None


def _is_last(dim: object, tensor: TensorProxy) -> bool:
    return are_static(dim) and dim in (-1, tensor.ndim - 1)


def _first(values: Sequence[TensorProxy]) -> TensorProxy:
    return values[0]


def _of_one_value(statistic: Statistic, bsym: BoundSymbol, result: TensorProxy, logits: Logits | None) -> Use | None:
    return Use(statistic, bsym, result, (Value(statistic, logits),), lambda: Begun(_first)) if logits else None


def _logsumexp(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    return _of_one_value("logsumexp", bsym, bsym.output, tracer.normalized_by(bsym))


def _argmax(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    scores, argmax = tensor_inputs(bsym)[0], _prim_in(bsym, prims.argmax)
    if argmax is None or not _is_last(argmax.args[1], scores) or scores.shape[-1] > _MOST_CLASSES_FOR_ARGMAX:
        return None
    *largest, result = bsym.flat_outs
    if result is None or any(each is not None and tracer.flow.readers(each) for each in largest):
        return None
    return _of_one_value("argmax", bsym, result, tracer.logits(scores))


def _gather(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    gather = _prim_in(bsym, prims.gather, prims.take_along_axis)
    if gather is None or len(tensors := tensor_inputs(bsym)) != 2:
        return None
    scores, index = tensors
    if not _is_last(gather.args[2], scores) or index.shape != (*scores.shape[:-1], 1):
        return None
    return _at_labels(bsym, scores, index, tracer, wraps=bsym.sym is ltorch.take_along_dim)


def _index(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    """`x[torch.arange(len(x)), labels]`."""
    scores, key = bsym.args
    if scores.ndim != 2 or type(key) is not tuple or len(key) != 2:
        return None
    if any(type(each) is not TensorProxy or each.shape != scores.shape[:1] for each in key):
        return None
    arange = tracer.flow.producer(key[0])
    iota = _prim_in(arange, prims.iota) if arange and arange.sym is ltorch.arange else None
    if iota is None or (iota.kwargs["start"], iota.kwargs["step"]) != (0, 1):
        return None
    return _at_labels(bsym, scores, key[1], tracer, wraps=True)


def _at_labels(bsym: BoundSymbol, scores: TensorProxy, index: TensorProxy, tracer: Tracer, wraps: bool) -> Use | None:
    if dtypes.to_torch_dtype(index.dtype) not in (torch.int32, torch.int64):
        return None
    finish: Finish = _first
    path: tuple[TensorProxy, ...] = ()
    maker = tracer.maker(scores)
    if maker and maker.sym is ltorch.neg and is_detached(scores) <= is_detached(bsym.output):
        finish, path, scores = lambda values: -values[0], (scores,), tensor_inputs(maker)[0]
    if log_p := tracer.distribution(scores, "log_softmax"):
        value = Value("log_prob", log_p)
    elif not path and (p := tracer.distribution(scores, "softmax")):
        value, finish = Value("log_prob", p), lambda values: prims.exp(values[0])
    elif logits := tracer.logits(scores):
        value = Value("logit", logits)
    else:
        return None

    def begin() -> Begun:
        label, classes = clang.reshape(cast(index, torch.int64), scores.shape[:-1]), scores.shape[-1]
        label = prims.where(label < 0, label + classes, label) if wraps else label
        return Begun(finish, checked_on_cpu(label, classes, None))

    return Use("gather", bsym, bsym.output, (value,), begin, (index,), path)


def _label_loss(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    scores, target, weight, options = bsym.args
    is_nll = bsym.sym is cross_entropy.nll_loss
    logits = tracer.distribution(scores, "log_softmax") if is_nll else tracer.logits(scores, options.scaling)
    if logits is None or options.dim != scores.ndim - 1:
        return None

    def begin() -> Begun:
        task = traced_label_task(scores, target, weight, options)

        def finish(values: Sequence[TensorProxy]) -> TensorProxy:
            return from_log_probabilities(task, values[0], values[1] if options.smoothing else None)

        return Begun(finish, where(task.live, task.label, 0), task.live)

    values = (Value("log_prob", logits), Value("log_prob_sum", logits))[: 1 + bool(options.smoothing)]
    name, constants = "nll_loss" if is_nll else "cross_entropy", (target, *([] if weight is None else [weight]))
    return Use(name, bsym, bsym.output, values, begin, constants, class_weights=weight)


def _summed(name: str, bsym: BoundSymbol, found: Terms | None, dims: Sequence[int], divisor: int | None) -> Use | None:
    """The terms' sum over the classes and these other dimensions."""
    if found is None:
        return None

    def finish(values: Sequence[TensorProxy]) -> TensorProxy:
        columns = [clang.reshape(each, (*each.shape, 1)) for each in values]
        total = clang.reshape(found.total(columns), values[0].shape)
        total = sum_all(total) if len(dims) == total.ndim else sum_over(total, tuple(dims))
        return total if divisor is None else total / divisor

    return Use(name, bsym, bsym.output, found.values, lambda: Begun(finish), found.constants, found.path)


def _soft_cross_entropy(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    scores, target, weight, options = bsym.args
    if weight is not None or options.smoothing or options.dim != scores.ndim - 1:
        return None
    found = terms.of_pair(
        "cross_entropy", tracer.distribution(target, "softmax"), tracer.logits(scores, options.scaling)
    )
    task = soft_task(scores, target, None, options)
    return _summed("cross_entropy", bsym, found, range(scores.ndim - 1) if task.sums else (), task.divisor)


def _kl_div(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    task = divergence_task(*bsym.args)
    found = terms.of_kl_div(bsym, tracer) if task.sums else None
    return _summed("kl_div", bsym, found, range(task.input.ndim - 1), task.divisor)


def _sum(bsym: BoundSymbol, tracer: Tracer) -> Use | None:
    summed, total = tensor_inputs(bsym)[0], _prim_in(bsym, prims.sum)
    if total is None or not are_static(*total.args[1]) or summed.ndim - 1 not in total.args[1]:
        return None
    if not dtypes.is_float_dtype(bsym.output.dtype) or bsym.output.dtype.bytes < summed.dtype.bytes:
        return None
    found = terms.of_tensor(summed, tracer, not is_detached(bsym.output))
    divisor = math.prod(summed.shape[dim] for dim in total.args[1]) if bsym.sym is ltorch.mean else None
    return _summed(_name_of(found), bsym, found, sorted(total.args[1])[:-1], divisor)


def _name_of(found: Terms | None) -> str:
    value = found.values[-1] if found else None
    if value is None or value.partner is None:
        return "sum"
    return "entropy" if value.partner.root.name == value.logits.root.name else "divergence"


_PARSERS: dict[object, Callable[[BoundSymbol, Tracer], Use | None]] = {
    softmax.logsumexp: _logsumexp,
    ltorch.argmax: _argmax,
    ltorch.torch_max: _argmax,
    ltorch.gather: _gather,
    ltorch.take_along_dim: _gather,
    ltorch.getitem: _index,
    cross_entropy.cross_entropy: _label_loss,
    cross_entropy.nll_loss: _label_loss,
    cross_entropy.soft_cross_entropy: _soft_cross_entropy,
    kl_div.kl_div: _kl_div,
    ltorch.sum: _sum,
    ltorch.mean: _sum,
}
