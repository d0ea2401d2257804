"""Traces an N×V tensor back to the scores from which it comes as logits, or as their softmax or log-softmax."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import thunder.torch as ltorch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.tensors import are_static, is_empty
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._patterns.readouts import rows
from thunder_lossfuse._patterns.steps import DETACH, Kind, Step, is_detached, steps_before, with_step
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._tasks import UNSCALED, Scaling

Form = Literal["logits", "log_softmax", "softmax"]
_CONVERSIONS: dict[object, tuple[Form, Form]] = {
    ltorch.exp: ("log_softmax", "softmax"),
    ltorch.log: ("softmax", "log_softmax"),
}


@dataclass(frozen=True, eq=False)
class Logits:
    root: TensorProxy
    scaling: Scaling
    form: Form = "logits"
    steps: tuple[Step, ...] = ()  # from the root onwards
    path: tuple[TensorProxy, ...] = ()  # the N×V tensors after the root, which a readout does without
    is_frozen: bool = False  # no gradient gets back to the root

    @property
    def row_steps(self) -> list[Step]:
        return [step for step in self.steps if step.kind in rows.ROW_VIEWS]

    def then(self, result: TensorProxy, bsym: BoundSymbol, *steps: Step) -> "Logits":
        is_frozen = self.is_frozen or is_detached(result) or bsym.sym in DETACH
        return replace(self, steps=self.steps + steps, path=(*self.path, result), is_frozen=is_frozen)

    def has_rows_of(self, other: "Logits") -> bool:
        """Whether each row is the same one of both roots."""
        ours, theirs = (rows.origins(each.root, each.row_steps) for each in (self, other))
        return self.root.numel == other.root.numel and ours.equal(theirs)

    def equals(self, other: "Logits") -> bool:
        keys = {(each.root.name, each.scaling, each.is_frozen) for each in (self, other)}
        return len(keys) == 1 and self.has_rows_of(other)


def is_matrix(tensor: Any) -> bool:
    if type(tensor) is not TensorProxy or not dtypes.is_float_dtype(tensor.dtype) or tensor.dtype.bytes < 2:
        return False
    return tensor.ndim > 1 and are_static(*tensor.shape) and not is_empty(tensor.shape)


def is_plain_binary(bsym: BoundSymbol) -> bool:
    """Of two tensors of the result's shape, with no `alpha`."""
    alike = [each for each in bsym.args if isinstance(each, TensorProxy) and each.shape == bsym.output.shape]
    return len(alike) == len(bsym.args) == 2 and bsym.kwargs.get("alpha") in (None, 1)


class Tracer:
    """It does not look behind the tensors in `stops`, which exist anyway."""

    def __init__(self, flow: Dataflow, stops: Collection[str]) -> None:
        self.flow, self._stops = flow, stops

    def maker(self, tensor: TensorProxy) -> BoundSymbol | None:
        """The operation that made the tensor, if that may be left out."""
        if tensor.name in self._stops or not is_matrix(tensor):
            return None
        return self.flow.producer(tensor)

    def logits(self, tensor: TensorProxy, scaling: Scaling = UNSCALED) -> Logits | None:
        """Of which the caller reads `tensor` under `scaling`."""
        if not is_matrix(tensor):
            return None
        steps = self._steps(tensor)
        is_scale = bool(steps) and steps[0].kind in (Kind.SCALE, Kind.TANH)
        earlier_scaling = with_step(scaling, steps[0]) if is_scale else scaling if _only_moves(steps) else None
        earlier = earlier_scaling and self.logits(steps[0].source, earlier_scaling)
        return earlier.then(tensor, steps[0].bsym, *steps) if earlier else Logits(tensor, scaling)

    def distribution(self, tensor: TensorProxy, form: Form) -> Logits | None:
        """If the tensor is a softmax or a log-softmax over the last dimension, as `form` says."""
        bsym, steps = self.maker(tensor), self._steps(tensor)
        if bsym is None:
            return None
        earlier = None
        if _only_moves(steps):
            earlier = self.distribution(steps[0].source, form)
        elif bsym.sym is getattr(softmax, form):
            earlier = self.normalized_by(bsym)
        elif bsym.sym in _CONVERSIONS and _CONVERSIONS[bsym.sym][1] == form:
            earlier = self.distribution(tensor_inputs(bsym)[0], _CONVERSIONS[bsym.sym][0])
        elif bsym.sym is ltorch.sub and form == "log_softmax":
            earlier = self._less_its_logsumexp(bsym)
        return earlier and replace(earlier.then(tensor, bsym, *steps), form=form)

    def normalized_by(self, operator: BoundSymbol) -> Logits | None:
        """Of a softmax, log-softmax or logsumexp over the last dimension."""
        scores, options = operator.args
        return self.logits(scores, options.scaling) if options.dims == (scores.ndim - 1,) else None

    def _steps(self, tensor: TensorProxy) -> list[Step]:
        return steps_before(tensor, self.flow)[::-1] if self.maker(tensor) else []

    def _less_its_logsumexp(self, difference: BoundSymbol) -> Logits | None:
        if len(tensor_inputs(difference)) != 2 or len(difference.args) != 2:
            return None
        (scores, column), flow = difference.args, self.flow
        unsqueeze = flow.producer(column)
        if difference.kwargs.get("alpha") not in (None, 1) or column.shape != (*scores.shape[:-1], 1):
            return None
        if unsqueeze is None or unsqueeze.sym is not ltorch.unsqueeze:
            return None
        total = tensor_inputs(unsqueeze)[0]
        operator = flow.producer(total)
        if operator is None or operator.sym is not softmax.logsumexp or total.shape != scores.shape[:-1]:
            return None
        logits, normalized = self.logits(scores), self.normalized_by(operator)
        if logits is None or normalized is None:
            return None
        normalized = replace(normalized, is_frozen=normalized.is_frozen or is_detached(total) or is_detached(column))
        return logits if logits.equals(normalized) else None


def _only_moves(steps: list[Step]) -> bool:
    """Whether they keep each row's values."""
    return bool(steps) and all(
        step.kind in (Kind.SAME, Kind.UPCAST) or (step.kind in rows.ROW_VIEWS and rows.keeps_classes(step))
        for step in steps
    )
