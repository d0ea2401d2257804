"""Recognises N×V terms whose sum over the classes is arithmetic on row statistics, such as `p * (log_p - log_q)`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy, pyval
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns.dataflow import tensor_inputs
from thunder_lossfuse._patterns.readouts.logits import Logits, Tracer, is_plain_binary
from thunder_lossfuse._patterns.steps import DETACH, Kind, is_detached, step_before
from thunder_lossfuse._rules.kl_div import kl_div
from thunder_lossfuse._tasks import Statistic

# The place of the operand whose row sums may stand in for it, and that of a value which must be 0.
_ROW_WISE: dict[object, tuple[tuple[int, ...], int | None]] = {
    ltorch.neg: ((0,), None),
    ltorch.mul: ((0, 1), None),
    ltorch.true_divide: ((0,), None),
    ltorch.masked_fill: ((0,), 2),
    ltorch.where: ((1,), 2),
}


@dataclass(frozen=True, eq=False)
class Value:
    """A reader, before its logits have a place in a readout."""

    statistic: Statistic
    logits: Logits
    partner: Logits | None = None

    @property
    def sides(self) -> list[Logits]:
        return [self.logits] if self.partner is None else [self.logits, self.partner]


@dataclass(frozen=True, eq=False)
class Terms:
    values: tuple[Value, ...]
    # Traces each row's sum from the values. All have a last dimension of size 1.
    total: Callable[[Sequence[TensorProxy]], TensorProxy] = lambda values: values[0]
    path: tuple[TensorProxy, ...] = ()  # the N×V tensors after the values' own paths
    constants: tuple[TensorProxy, ...] = ()  # that `total` reads

    def negated(self) -> "Terms":
        return replace(self, total=lambda values: ltorch.neg(self.total(values)))


def of_pair(statistic: Statistic, p: Logits | None, q: Logits | None) -> Terms | None:
    return Terms((Value(statistic, p, q),)) if p and q and p.root.device == q.root.device else None


def of_kl_div(operator: BoundSymbol, tracer: Tracer) -> Terms | None:
    input, target, options = operator.args
    if input.shape != target.shape or options.dims not in ((), (input.ndim - 1,)):
        return None
    forms = "log_softmax", "log_softmax" if options.log_target else "softmax"
    q, p = (
        tracer.logits(operand, scaling) if scaling else tracer.distribution(operand, form)  # type: ignore[arg-type]
        for operand, scaling, form in zip(
            operator.args, (options.input_scaling, options.target_scaling), forms, strict=False
        )
    )
    return of_pair("divergence" if options.log_target else "kl_div", p, q)


def of_tensor(tensor: TensorProxy, tracer: Tracer, has_gradient: bool) -> Terms | None:
    """`has_gradient` is false for a sum under `no_grad`."""
    if log_p := tracer.distribution(tensor, "log_softmax"):
        return Terms((Value("log_prob_sum", log_p),))
    bsym = tracer.maker(tensor)
    if bsym is None or (has_gradient and (is_detached(tensor) or bsym.sym in DETACH)):
        return None
    step, terms = step_before(tensor, tracer.flow), None
    if step and step.kind in (Kind.SAME, Kind.UPCAST):
        terms = of_tensor(step.source, tracer, has_gradient)
    elif bsym.sym is kl_div:
        terms = of_kl_div(bsym, tracer)
    elif bsym.sym is ltorch.mul and is_plain_binary(bsym):
        first, second = bsym.args
        terms = _of_product(first, second, tracer, has_gradient) or _of_product(second, first, tracer, has_gradient)
    elif bsym.sym in (ltorch.add, ltorch.sub) and is_plain_binary(bsym):
        terms = _of_sum(bsym, *(of_tensor(each, tracer, has_gradient) for each in bsym.args))
    elif bsym.sym in _ROW_WISE and not any(bsym.kwargs.values()):
        terms = _of_row_wise(bsym, tracer, has_gradient)
    return terms and replace(terms, path=(*terms.path, tensor))


def _of_sum(bsym: BoundSymbol, first: Terms | None, second: Terms | None) -> Terms | None:
    if first is None or second is None:
        return None
    count = len(first.values)
    return Terms(
        first.values + second.values,
        lambda values: bsym.sym(first.total(values[:count]), second.total(values[count:])),
        first.path + second.path,
        first.constants + second.constants,
    )


def _of_row_wise(bsym: BoundSymbol, tracer: Tracer, has_gradient: bool) -> Terms | None:
    """An operation that treats all classes of a row alike, and commutes with their sum."""
    places, zero_place = _ROW_WISE[bsym.sym]
    place = next((each for each in places if getattr(bsym.args[each], "shape", None) == bsym.output.shape), None)
    if place is None or (zero_place is not None and not _is_zero(bsym.args[zero_place])):
        return None
    constants = [each for at, each in enumerate(bsym.args) if at != place and isinstance(each, TensorProxy)]
    if any(each.shape[-1:] not in ((), (1,)) for each in constants):
        return None
    terms = of_tensor(bsym.args[place], tracer, has_gradient)
    if terms is None:
        return None
    return replace(
        terms,
        total=lambda values: bsym.sym(*bsym.args[:place], terms.total(values), *bsym.args[place + 1 :]),
        constants=(*terms.constants, *constants),
    )


def _is_zero(value: object) -> bool:
    return not isinstance(value, TensorProxy) and pyval(value) == 0


def _of_product(weights: TensorProxy, logs: TensorProxy, tracer: Tracer, has_gradient: bool) -> Terms | None:
    for place, factor in enumerate((weights, logs)):
        bsym = tracer.maker(factor)
        if bsym and bsym.sym is ltorch.neg and not (has_gradient and is_detached(factor)):
            factors = [weights, logs]
            factors[place] = tensor_inputs(bsym)[0]
            terms = _of_product(factors[0], factors[1], tracer, has_gradient)
            return terms and replace(terms.negated(), path=(*terms.path, factor))
    p = tracer.distribution(weights, "softmax")
    if p is None:
        return None
    if cross_entropy := of_pair("cross_entropy", p, tracer.distribution(logs, "log_softmax")):
        return cross_entropy.negated()
    bsym = tracer.maker(logs)
    if bsym and bsym.sym is ltorch.sub and is_plain_binary(bsym) and not (has_gradient and is_detached(logs)):
        first, second = (tracer.distribution(each, "log_softmax") for each in bsym.args)
        for own, q in ((first, second), (second, first)):
            if own and own.equals(p) and (terms := of_pair("divergence", p, q)):
                return replace(terms if own is first else terms.negated(), path=(*own.path, logs))
    logits = tracer.logits(logs)
    if logits is None or logits.root.name != p.root.name:
        return None
    # Σ p·z = logsumexp(z) + Σ p·log softmax(z)
    values = Value("logsumexp", logits), Value("cross_entropy", p, logits)
    return Terms(values, lambda values: ltorch.sub(*values))
