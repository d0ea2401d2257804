"""A scaling and a readout in tensor methods, so that one text serves Thunder's traces and the CPU's chunks.

A readout's values for each row keep a last dimension of size 1. `positions` numbers the classes.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.tasks import UNSCALED, Readout, Scaling, Statistic, Tensor

# With its upstream gradient, its value and, of a mixture m, its overlap Σ p·b·q / m.
_Trained = tuple[Statistic, Tensor, Tensor, Tensor | None]


def scaled(raw_logits: Tensor, scaling: Scaling, tanh: Callable[[Tensor], Tensor] = lambda each: each.tanh()) -> Tensor:
    logits = raw_logits if scaling.scale == 1 else raw_logits * scaling.scale
    logits = logits if scaling.cap is None else tanh(logits) * scaling.cap
    # Adding 0 rounds the product. Contracted with the next subtraction, it could differ from its own max.
    return logits if scaling == UNSCALED else logits + 0.0


def through_scaling(gradient: Tensor, logits: Tensor, scaling: Scaling) -> Tensor:
    """Turns the gradient of the scaled `logits` into that of the logits before their scaling."""
    if (cap := scaling.cap) is not None:
        gradient = gradient * ((cap - logits) * (1 + logits * (1 / cap)))
    return gradient if scaling.scale == 1 else gradient * scaling.scale


def _constant(task: Readout, place: int) -> Tensor:
    return task.constants[place].to(task.dtype).unsqueeze(-1)


class Scaled:
    """One of a readout's three logits. Each pass widens them afresh, or Thunder would save them wide."""

    def __init__(self, raw_logits: Tensor, task: Readout, which: int) -> None:
        self._scaling, place = task.scalings[which], task.row_scales[which]
        self._row_scale = None if place is None else _constant(task, place)
        self.before_row_scale = scaled(raw_logits.to(task.dtype), self._scaling)
        self.logits = self.before_row_scale if place is None else self.before_row_scale * self._row_scale + 0.0

    def for_raw_logits(self, gradient: Tensor) -> Tensor:
        gradient = gradient if self._row_scale is None else gradient * self._row_scale
        return through_scaling(gradient, self.before_row_scale, self._scaling)


class _Softmax(Scaled):
    def __init__(self, raw_logits: Tensor, task: Readout, which: int, stats: Sequence[Tensor] = ()) -> None:
        super().__init__(raw_logits, task, which)
        logits = self.logits
        self.largest = stats[0] if stats else logits.amax(-1, True)
        self.is_undefined = self.largest.abs() == math.inf
        self.shift = self.largest.masked_fill(self.is_undefined, 0.0)
        # Under nvFuser a second sum would cost a kernel, and eager, which is the reference there, cancels as much.
        self._keeps_digits = isinstance(logits, torch.Tensor)
        self.excess = stats[1] if stats else self._excess()
        self.total = self.excess + 1
        self.log_total = self.excess.log1p().masked_fill(self.is_undefined, math.nan)

    def _excess(self) -> Tensor:
        exponentials = (self.logits - self.shift).exp()
        excess = exponentials.sum(-1, True) - 1
        if not self._keeps_digits:
            return excess
        below_max = exponentials.masked_fill_(self.logits == self.largest, 0.0).sum(-1, True)
        return below_max.where(excess.abs() < 0.5, excess)

    def softmax_in_parts(self, factor: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A confident class has p = 1 - ε. The first part has its 1, which may cancel, and the second its ε."""
        whole = self.softmax_times(factor)
        if not self._keeps_digits:
            return whole, []
        is_confident = (self.logits == self.largest) & (self.excess < 1)
        return factor.where(is_confident, whole), [(-factor * self.excess / self.total).where(is_confident, 0.0)]

    def softmax_times(self, factor: Tensor) -> Tensor:
        return (self.logits - self.largest).exp() * (factor / self.total)

    def log_softmax(self) -> Tensor:
        return (self.logits - self.shift) - self.log_total


def _softmaxes(task: Readout, stats: Sequence[Tensor] = ()) -> dict[int, _Softmax]:
    given = zip((task.logits, task.logits, task.teacher), task.scalings, strict=True)
    return {
        place: _Softmax(logits, task, place, stats[2 * place : 2 * place + 2])
        for place, (logits, scaling) in enumerate(given)
        if logits is not None and scaling is not None
    }


def _log_ratio(statistic: Statistic, log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns what a divergence averages under p."""
    if statistic.name == "cross_entropy":
        return -log_q
    return (log_p if statistic.name == "divergence" else log_p.masked_fill(log_p == -math.inf, 0.0)) - log_q


def _in_mixture(statistic: Statistic, task: Readout, softmaxes: dict[int, _Softmax]) -> tuple[Tensor, Tensor]:
    """Returns log p - log m and b·q / m for m = a·p + b·q, and zeros where p is 0."""
    assert statistic.mixture and statistic.q is not None
    log_p, log_q = softmaxes[statistic.p].log_softmax(), softmaxes[statistic.q].log_softmax()
    log_a, log_b = (_constant(task, place) for place in statistic.mixture)
    odds = (log_q + log_b) - (log_p + log_a)
    larger = (log_q + log_b - log_p).maximum(log_a.expand(odds.shape))
    ratio, share = -larger - (-odds.abs()).exp().log1p(), 1 / ((-odds).exp() + 1)
    return ratio.masked_fill(log_p == -math.inf, 0.0), share.masked_fill(log_p == -math.inf, 0.0)


def _weighted(task: Readout, values: Tensor) -> Tensor:
    return values if task.class_weights is None else values * task.class_weights.to(task.dtype)


def _value(
    statistic: Statistic, task: Readout, softmaxes: dict[int, _Softmax], positions: Tensor, mass: Tensor
) -> Tensor:
    p = softmaxes[statistic.p]
    if statistic.name == "logsumexp":
        return p.shift + p.excess.log1p()
    if statistic.name == "argmax":
        return p.logits.argmax(-1, True)
    if statistic.label is not None:
        label = task.labels[statistic.label].unsqueeze(-1)
        # No logit exceeds the max. nvFuser fails to compile a sum of wide rows that does not wait for it.
        logit = p.logits.masked_fill((positions != label) | (p.logits > p.largest), 0.0).sum(-1, True)
        logit = logit.masked_fill((label < 0) | (label >= positions.shape[0]), math.nan)
        return logit if statistic.name == "logit" else (logit - p.shift) - p.log_total
    if statistic.mixture:
        return (p.softmax_times(1.0) * _in_mixture(statistic, task, softmaxes)[0]).sum(-1, True)
    shifted = p.logits - p.shift
    if statistic.q is None:
        return _weighted(task, shifted).sum(-1, True) - mass * p.log_total
    q = softmaxes[statistic.q]
    terms = shifted.exp() * _log_ratio(statistic, shifted, q.logits - q.shift)
    return terms.sum(-1, True) / p.total - _log_ratio(statistic, p.log_total, q.log_total)


def row_stats(task: Readout, positions: Tensor) -> list[Tensor]:
    """Returns the columns of a readout's statistics, in the order that `tasks` gives."""
    softmaxes = _softmaxes(task)
    zeros = softmaxes[0].shift * 0
    stats = [zeros] * tasks.FIRST_VALUE_COLUMN
    for place, p in softmaxes.items():
        stats[2 * place : 2 * place + 2] = p.largest, p.excess
    mass = positions.shape[0] if task.class_weights is None else task.class_weights.to(task.dtype).sum()
    stats[tasks.MASS_COLUMN] = zeros + mass
    values, overlaps = [], []
    for each in task.statistics:
        value, overlap = _value(each, task, softmaxes, positions, mass), zeros
        if each.mixture:
            overlap = (softmaxes[each.p].softmax_times(1.0) * _in_mixture(each, task, softmaxes)[1]).sum(-1, True)
        if each.tangent is not None:
            trained = each, zeros + 1, value, overlap
            slopes = _by_softmax(task, softmaxes, positions, mass, [trained]).get(each.tangent, zeros)
            value = (slopes * softmaxes[each.tangent].before_row_scale).masked_fill(slopes == 0, 0.0).sum(-1, True)
        values.append(value if task.valid is None else value.masked_fill(~task.valid.unsqueeze(-1), 0))
        overlaps.append(overlap)
    return (stats + values + overlaps)[: task.narrow_columns]


def _upstream(statistic: Statistic, task: Readout, softmaxes: dict[int, _Softmax], value: Tensor) -> Tensor:
    """Returns a statistic's upstream gradient, but for the common factor. It is NaN where eager's row would be."""
    upstream = 0 if statistic.weight is None else task.weights[statistic.weight].to(task.dtype).unsqueeze(-1)
    if statistic.slope is not None:
        slope = task.weights[statistic.slope].to(task.dtype).unsqueeze(-1)
        upstream = upstream + (slope * value).masked_fill(slope == 0, 0.0)
    is_undefined = value != value
    if statistic.q is not None:
        is_undefined = softmaxes[statistic.p].is_undefined | softmaxes[statistic.q].is_undefined
    return upstream.masked_fill(is_undefined & (upstream != 0), math.nan)  # type: ignore[union-attr]


def gradient(
    task: Readout,
    positions: Tensor,
    stats: Sequence[Tensor],
    factor: Tensor | None,
    at_labels: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """Returns the logits' gradient for the task's weights times `factor`. It is not yet rounded.

    `at_labels` are further terms of the gradients of the scaled logits.
    """
    softmaxes, values, trained = _softmaxes(task, stats), stats[tasks.FIRST_VALUE_COLUMN :], []
    is_idle: Tensor = True
    for place, statistic in enumerate(task.statistics):
        if statistic.has_gradient:
            upstream = _upstream(statistic, task, softmaxes, values[place])
            is_zero = upstream == 0
            is_idle = is_zero & is_idle
            upstream = upstream if factor is None else (upstream * factor).masked_fill(is_zero, 0.0)
            overlap = values[len(task.statistics) + place] if statistic.mixture else None
            trained.append((statistic, upstream, values[place], overlap))
    found = _by_softmax(task, softmaxes, positions, stats[tasks.MASS_COLUMN], trained, at_labels)
    parts = [softmaxes[place].for_raw_logits(each) for place, each in found.items() if place != tasks.TEACHER]
    is_idle = is_idle if task.valid is None else is_idle | ~task.valid.unsqueeze(-1)
    total = _total(parts or [softmaxes[0].softmax_times(0.0)]).masked_fill(is_idle, 0.0)
    for place, terms in (at_labels or {}).items():  # an idle row has these alone, even if its softmax is NaN
        total += softmaxes[place].for_raw_logits(terms).where(is_idle & (terms != 0), 0.0)
    return total


def _by_softmax(
    task: Readout,
    softmaxes: dict[int, _Softmax],
    positions: Tensor,
    mass: Tensor,
    trained: Sequence[_Trained],
    at_labels: Mapping[int, Tensor] | None = None,
) -> dict[int, Tensor]:
    """Returns the gradient of each of the scaled logits that has one. The terms that may cancel are added first."""
    shares: dict[int, list[Tensor]] = {place: [] for place in softmaxes}  # multiples of each softmax
    large = {place: [at_labels[place]] if at_labels and place in at_labels else [] for place in softmaxes}
    small: dict[int, list[Tensor]] = {place: [] for place in softmaxes}
    for statistic, upstream, value, overlap in trained:
        p = softmaxes[statistic.p]
        if statistic.name in ("logsumexp", "log_prob"):
            shares[statistic.p].append(upstream if statistic.name == "logsumexp" else -upstream)
        if statistic.label is not None:
            is_elsewhere = positions != task.labels[statistic.label].unsqueeze(-1)
            large[statistic.p].append(upstream.expand(p.logits.shape).masked_fill(is_elsewhere, 0.0))
        if statistic.name == "log_prob_sum":
            shares[statistic.p].append(-upstream * mass)
            small[statistic.p].append(_weighted(task, upstream))
        if statistic.q is None:
            continue
        q, is_zero = softmaxes[statistic.q], upstream == 0
        ratio, share = _in_mixture(statistic, task, softmaxes) if statistic.mixture else (None, None)
        if statistic.trains_p:
            for_p = (_log_ratio(statistic, p.log_softmax(), q.log_softmax()) if ratio is None else ratio) - value
            for_p = for_p + (share - overlap) if share is not None and statistic.trains_mixture else for_p
            small[statistic.p].append((p.softmax_times(upstream) * for_p).masked_fill(is_zero, 0.0))
        if statistic.trains_q and q is not p:
            shares[statistic.q].append(upstream if share is None else (upstream * overlap).masked_fill(is_zero, 0.0))
            first, others = p.softmax_in_parts(upstream) if share is None else (p.softmax_times(upstream) * share, [])
            large[statistic.q].append(-first.masked_fill(is_zero, 0.0))
            small[statistic.q] += [-each.masked_fill(is_zero, 0.0) for each in others]

    for place, multiples in shares.items():
        if multiples:
            first, others = softmaxes[place].softmax_in_parts(_total(multiples))
            large[place].insert(0, first)
            small[place] += others
    return {place: _total(terms) for place in softmaxes if (terms := large[place] + small[place])}


def _total(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
