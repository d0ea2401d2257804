"""Each statistic's value, its gradient, and how the values of a row's parts merge into that of the whole row.

They use only tensor methods, so one text serves Thunder's traces and the tiles of a head on the CPU. A value for each
row keeps a last dimension of size 1. `_kernels/readout` has the values and gradients again, in Triton.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from thunder_lossfuse._core.query import TEACHER, UNSCALED, Readout, Scaling, Statistic
from thunder_lossfuse._core.tensors import Tensor


def scaled(raw_logits: Tensor, scaling: Scaling, tanh: Callable[[Tensor], Tensor] = lambda x: x.tanh()) -> Tensor:
    logits = raw_logits if scaling.scale == 1 else raw_logits * scaling.scale
    logits = logits if scaling.cap is None else tanh(logits) * scaling.cap
    # Adding 0 rounds the product. Contracted with the next subtraction, it could differ from its own max.
    return logits if scaling == UNSCALED else logits + 0.0


def through_scaling(grad: Tensor, logits: Tensor, scaling: Scaling) -> Tensor:
    """Turns the gradient of the scaled `logits` into that of the logits before their scaling."""
    if (cap := scaling.cap) is not None:
        grad = grad * ((cap - logits) * (1 + logits * (1 / cap)))
    return grad if scaling.scale == 1 else grad * scaling.scale


def _per_row(readout: Readout, vector: Tensor) -> Tensor:
    return vector.to(readout.query.dtype).unsqueeze(-1)


class ScaledLogits:
    """The logits of one of a readout's softmaxes. Each pass widens them afresh, or Thunder would save them wide."""

    def __init__(self, raw_logits: Tensor, readout: Readout, which: int) -> None:
        self._scaling, place = readout.query.scalings[which], readout.query.row_scales[which]
        self._row_scale = None if place is None else _per_row(readout, readout.constants[place])
        self.before_row_scale = scaled(raw_logits.to(readout.query.dtype), self._scaling)
        self.logits = self.before_row_scale if place is None else self.before_row_scale * self._row_scale + 0.0

    def grad_raw_logits(self, grad: Tensor) -> Tensor:
        grad = grad if self._row_scale is None else grad * self._row_scale
        return through_scaling(grad, self.before_row_scale, self._scaling)


class RowSoftmax(ScaledLogits):
    """It also collects the terms of its logits' gradient. The large ones may cancel, so they are added up first."""

    def __init__(self, readout: Readout, which: int, max_and_excess: Sequence[Tensor]) -> None:
        super().__init__(readout.teacher if which == TEACHER else readout.logits, readout, which)
        self.max = max_and_excess[0] if max_and_excess else self.logits.amax(-1, True)
        self.is_undefined = self.max.abs() == math.inf
        self.shift = self.max.masked_fill(self.is_undefined, 0.0)
        # Under nvFuser a second sum would cost a kernel, and eager, which is the reference there, cancels as much.
        self._keeps_digits = isinstance(self.logits, torch.Tensor)
        self.excess = max_and_excess[1] if max_and_excess else self._excess()
        self.sum_exp = self.excess + 1
        self.log_sum_exp = self.excess.log1p().masked_fill(self.is_undefined, math.nan)
        self.multiples, self.large, self.small = list[Tensor](), list[Tensor](), list[Tensor]()

    def _excess(self) -> Tensor:
        exponentials = (self.logits - self.shift).exp()
        excess = exponentials.sum(-1, True) - 1
        if not self._keeps_digits:
            return excess
        below_max = exponentials.masked_fill_(self.logits == self.max, 0.0).sum(-1, True)
        return below_max.where(excess.abs() < 0.5, excess)

    def times(self, factor: Tensor) -> Tensor:
        return (self.logits - self.max).exp() * (factor / self.sum_exp)

    def times_in_parts(self, factor: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A confident class has p = 1 - ε. The large part has its 1, and the small one its ε."""
        if not self._keeps_digits:
            return self.times(factor), []
        is_confident = (self.logits == self.max) & (self.excess < 1)
        small = (-factor * self.excess / self.sum_exp).where(is_confident, 0.0)
        return factor.where(is_confident, self.times(factor)), [small]

    def log(self) -> Tensor:
        return (self.logits - self.shift) - self.log_sum_exp

    def take_grad(self) -> Tensor | None:
        """Adds up the terms, and forgets them. `multiples` are those of the softmax itself."""
        large, small = self.times_in_parts(reduce(operator.add, self.multiples)) if self.multiples else (None, [])
        terms = [*([] if large is None else [large]), *self.large, *self.small, *small]
        self.multiples, self.large, self.small = [], [], []
        return reduce(operator.add, terms) if terms else None


class SoftmaxParts(NamedTuple):
    """One softmax over consecutive parts of the classes, which the first dimension of its tensors numbers."""

    max: Tensor
    log_shares: Tensor  # of the row's probability

    def average(self, values: Tensor) -> Tensor:
        """A part whose logits are all -inf has no softmax of its own, and counts for nothing."""
        return (self.log_shares.exp() * values.where(self.max != -math.inf, 0.0)).sum(0)


class Shards(NamedTuple):
    p: SoftmaxParts
    q: SoftmaxParts
    masses: Tensor
    first_classes: Tensor
    has_label: Tensor


class _Definition:
    """A statistic of the logits z, which `positions` numbers, and of their softmax p."""

    def __init__(
        self, statistic: Statistic, readout: Readout, softmaxes: Mapping[int, RowSoftmax], positions: Tensor
    ) -> None:
        self.statistic, self.readout, self.positions = statistic, readout, positions
        self.p, self.q = softmaxes[statistic.p], softmaxes[statistic.p if statistic.q is None else statistic.q]

    def value(self, mass: Tensor) -> Tensor:
        """`mass` is the sum of the class weights, or else the number of classes."""
        raise NotImplementedError

    def overlap(self) -> Tensor:
        raise NotImplementedError

    def grad_output(self, value: Tensor) -> Tensor:
        """But for the common factor. It is NaN where eager's gradient of the row would be."""
        statistic, weights = self.statistic, self.readout.weights
        grad = 0 if statistic.weight is None else _per_row(self.readout, weights[statistic.weight])
        if statistic.slope is not None:
            slope = _per_row(self.readout, weights[statistic.slope])
            grad = grad + (slope * value).masked_fill(slope == 0, 0.0)
        is_undefined = value != value if statistic.q is None else self.p.is_undefined | self.q.is_undefined
        return grad.masked_fill(is_undefined & (grad != 0), math.nan)  # type: ignore[union-attr]

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        """Hands the softmaxes the terms of their gradients."""

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        """Takes the value of each part under that part's own softmax."""
        raise NotImplementedError


class _LogSumExp(_Definition):
    def value(self, mass: Tensor) -> Tensor:
        return self.p.shift + self.p.excess.log1p()

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        self.p.multiples.append(grad)

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        return values.logsumexp(0)


class _Argmax(_Definition):
    def value(self, mass: Tensor) -> Tensor:
        return self.p.logits.argmax(-1, True)

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        return (values + shards.first_classes).gather(0, shards.p.max.argmax(0, keepdim=True))[0]


class _Logit(_Definition):
    """z at the label."""

    def value(self, mass: Tensor) -> Tensor:
        label, logits = self._label(), self.p.logits
        # No logit exceeds the max. nvFuser fails to compile a sum of wide rows that does not wait for it.
        logit = logits.masked_fill((self.positions != label) | (logits > self.p.max), 0.0).sum(-1, True)
        return logit.masked_fill((label < 0) | (label >= self.positions.shape[0]), math.nan)

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        self.p.large.append(grad.expand(self.p.logits.shape).masked_fill(self.positions != self._label(), 0.0))

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        return values.where(shards.has_label, 0.0).sum(0).where(shards.has_label.any(0), math.nan)

    def _label(self) -> Tensor:
        return self.readout.labels[self.statistic.label or 0].unsqueeze(-1)


class _LogProb(_Logit):
    """log p at the label."""

    def value(self, mass: Tensor) -> Tensor:
        return (super().value(mass) - self.p.shift) - self.p.log_sum_exp

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        self.p.multiples.append(-grad)
        super().add_grad(grad, value, mass, overlap)

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        return _Logit.merge(values.where(shards.p.max != -math.inf, 0.0) + shards.p.log_shares, shards)


class _LogProbSum(_Definition):
    """Σ class_weights·log p."""

    def value(self, mass: Tensor) -> Tensor:
        return self._weighted(self.p.logits - self.p.shift).sum(-1, True) - mass * self.p.log_sum_exp

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        self.p.multiples.append(-grad * mass)
        self.p.small.append(self._weighted(grad))

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        moves = (shards.masses * shards.p.log_shares).where(shards.masses != 0, 0.0)
        return (values.where(shards.p.max != -math.inf, 0.0) + moves).sum(0)

    def _weighted(self, values: Tensor) -> Tensor:
        weights = self.readout.class_weights
        return values if weights is None else values * weights.to(self.readout.query.dtype)


class _DivergenceStatistic(_Definition):
    """Σ p·(log p - log q), for another softmax q. The subclasses average other terms under p."""

    @staticmethod
    def term(log_p: Tensor, log_q: Tensor) -> Tensor:
        return log_p - log_q

    def value(self, mass: Tensor) -> Tensor:
        p, q, shifted = self.p, self.q, self.p.logits - self.p.shift
        terms = shifted.exp() * self.term(shifted, q.logits - q.shift)
        return terms.sum(-1, True) / p.sum_exp - self.term(p.log_sum_exp, q.log_sum_exp)

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        p, q, is_zero = self.p, self.q, grad == 0  # the teacher's logits may be NaN in such a row
        if self.statistic.trains_p:
            p.small.append((p.times(grad) * (self.term(p.log(), q.log()) - value)).masked_fill(is_zero, 0.0))
        if self.statistic.trains_q and q is not p:
            large, small = p.times_in_parts(grad)
            q.multiples.append(grad)
            q.large.append(-large.masked_fill(is_zero, 0.0))
            q.small += [-part.masked_fill(is_zero, 0.0) for part in small]

    @classmethod
    def merge(cls, values: Tensor, shards: Shards) -> Tensor:
        terms = cls.term(shards.p.log_shares, shards.q.log_shares)
        # As in eager, a probability of 0 times an infinite term is NaN.
        return shards.p.average(values + terms) + (0 * terms.where(shards.p.max == -math.inf, 0.0)).sum(0)


class _CrossEntropyStatistic(_DivergenceStatistic):
    """-Σ p·log q, which is the entropy if q is p."""

    @staticmethod
    def term(log_p: Tensor, log_q: Tensor) -> Tensor:
        return -log_q


class _KlDiv(_DivergenceStatistic):
    """As in `F.kl_div`, a probability of 0 contributes 0."""

    @staticmethod
    def term(log_p: Tensor, log_q: Tensor) -> Tensor:
        return log_p.masked_fill(log_p == -math.inf, 0.0) - log_q


class _MixtureStatistic(_Definition):
    """Σ p·(log p - log m) for m = a·p + b·q. Its gradient needs the overlap Σ p·b·q / m too."""

    def value(self, mass: Tensor) -> Tensor:
        return (self.p.times(1.0) * self._log_ratio_and_share()[0]).sum(-1, True)

    def overlap(self) -> Tensor:
        return (self.p.times(1.0) * self._log_ratio_and_share()[1]).sum(-1, True)

    def add_grad(self, grad: Tensor, value: Tensor, mass: Tensor, overlap: Tensor) -> None:
        p, q, is_zero, (log_ratio, share) = self.p, self.q, grad == 0, self._log_ratio_and_share()
        if self.statistic.trains_p:
            slopes = (log_ratio - value) + (share - overlap) if self.statistic.trains_mixture else log_ratio - value
            p.small.append((p.times(grad) * slopes).masked_fill(is_zero, 0.0))
        if self.statistic.trains_q and q is not p:
            q.multiples.append((grad * overlap).masked_fill(is_zero, 0.0))
            q.large.append(-(p.times(grad) * share).masked_fill(is_zero, 0.0))

    @staticmethod
    def merge(values: Tensor, shards: Shards) -> Tensor:
        """Each part's a and b must have been multiplied by its shares of p and q."""
        return shards.p.average(values + shards.p.log_shares)

    def _log_ratio_and_share(self) -> tuple[Tensor, Tensor]:
        """Returns log p - log m and b·q / m, and zeros where p is 0."""
        log_p, log_q = self.p.log(), self.q.log()
        log_a, log_b = (_per_row(self.readout, self.readout.constants[at]) for at in self.statistic.mixture or ())
        odds = (log_q + log_b) - (log_p + log_a)
        larger = (log_q + log_b - log_p).maximum(log_a.expand(odds.shape))
        log_ratio, share = -larger - (-odds.abs()).exp().log1p(), 1 / ((-odds).exp() + 1)
        return log_ratio.masked_fill(log_p == -math.inf, 0.0), share.masked_fill(log_p == -math.inf, 0.0)


DEFINITIONS: dict[str, type[_Definition]] = {
    "logsumexp": _LogSumExp,
    "argmax": _Argmax,
    "logit": _Logit,
    "log_prob": _LogProb,
    "log_prob_sum": _LogProbSum,
    "cross_entropy": _CrossEntropyStatistic,
    "divergence": _DivergenceStatistic,
    "kl_div": _KlDiv,
    "mixture": _MixtureStatistic,
}
