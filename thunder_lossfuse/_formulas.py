"""A scaling and a readout in tensor methods, so that one text serves Thunder's traces and the CPU's chunks.

A readout's values for each row keep a last dimension of size 1. `positions` numbers the classes.
"""

import math
from collections.abc import Callable, Sequence

from thunder_lossfuse._tasks import (
    FIRST_VALUE_COLUMN,
    MASS_COLUMN,
    OTHER_VIEW,
    UNSCALED,
    Reader,
    Readout,
    Scaling,
    Tensor,
)


def scaled(scores: Tensor, scaling: Scaling, tanh: Callable[[Tensor], Tensor] = lambda each: each.tanh()) -> Tensor:
    """The logits."""
    logits = scores if scaling.scale == 1 else scores * scaling.scale
    logits = logits if scaling.cap is None else tanh(logits) * scaling.cap
    # Adding 0 rounds the product. Contracted with the next subtraction, it could differ from its own max.
    return logits if scaling == UNSCALED else logits + 0.0


def through_scaling(gradient: Tensor, logits: Tensor, scaling: Scaling) -> Tensor:
    """From the gradient of the logits to that of the scores."""
    if (cap := scaling.cap) is not None:
        gradient = gradient * ((cap - logits) * (1 + logits * (1 / cap)))
    return gradient if scaling.scale == 1 else gradient * scaling.scale


class _View:
    """Each pass widens the scores afresh, or Thunder would save them wide."""

    def __init__(self, scores: Tensor, scaling: Scaling, task: Readout, stats: Sequence[Tensor] = ()) -> None:
        self.scaling = scaling
        self.logits = logits = scaled(scores.to(task.dtype), scaling)
        self.largest = stats[0] if stats else logits.amax(-1, True)
        self.is_spoilt = self.largest.abs() == math.inf
        self.shift = self.largest.masked_fill(self.is_spoilt, 0.0)
        self.total = stats[1] if stats else (logits - self.shift).exp().sum(-1, True)
        self.log_total = self.total.log().masked_fill(self.is_spoilt, math.nan)

    def softmax_times(self, factor: Tensor) -> Tensor:
        return (self.logits - self.largest).exp() * (factor / self.total)

    def through_scaling(self, gradient: Tensor) -> Tensor:
        return through_scaling(gradient, self.logits, self.scaling)


def _views(task: Readout, stats: Sequence[Tensor] = ()) -> dict[int, _View]:
    given = (task.scores, task.scaling), (task.scores, task.second_scaling), (task.other, task.other_scaling)
    return {
        view: _View(scores, scaling, task, stats[2 * view : 2 * view + 2])
        for view, (scores, scaling) in enumerate(given)
        if scores is not None and scaling is not None
    }


def _log_ratio(reader: Reader, log_p: Tensor, log_q: Tensor) -> Tensor:
    """What a reader with a partner averages under p."""
    if reader.statistic == "cross_entropy":
        return -log_q
    return (log_p if reader.statistic == "divergence" else log_p.masked_fill(log_p == -math.inf, 0.0)) - log_q


def _weighted(task: Readout, values: Tensor) -> Tensor:
    return values if task.class_weights is None else values * task.class_weights.to(task.dtype)


def _value(reader: Reader, task: Readout, views: dict[int, _View], positions: Tensor, mass: Tensor) -> Tensor:
    view = views[reader.view]
    if reader.statistic == "logsumexp":
        return view.shift + view.total.log()
    if reader.statistic == "argmax":
        return view.logits.argmax(-1, True)
    if reader.label is not None:
        label = task.labels[reader.label].unsqueeze(-1)
        # No logit exceeds the max. nvFuser fails to compile a sum of wide rows that does not wait for it.
        logit = view.logits.masked_fill((positions != label) | (view.logits > view.largest), 0.0).sum(-1, True)
        logit = logit.masked_fill((label < 0) | (label >= positions.shape[0]), math.nan)
        return logit if reader.statistic == "logit" else (logit - view.shift) - view.log_total
    shifted = view.logits - view.shift
    if reader.partner is None:
        return _weighted(task, shifted).sum(-1, True) - mass * view.log_total
    partner = views[reader.partner]
    terms = shifted.exp() * _log_ratio(reader, shifted, partner.logits - partner.shift)
    return terms.sum(-1, True) / view.total - _log_ratio(reader, view.log_total, partner.log_total)


def statistics(task: Readout, positions: Tensor) -> list[Tensor]:
    """The columns that `_tasks` lays out."""
    views = _views(task)
    zeros = views[0].shift * 0
    stats = [zeros] * FIRST_VALUE_COLUMN
    for place, view in views.items():
        stats[2 * place : 2 * place + 2] = view.largest, view.total
    mass = positions.shape[0] if task.class_weights is None else task.class_weights.to(task.dtype).sum()
    stats[MASS_COLUMN] = zeros + mass
    values = [_value(reader, task, views, positions, mass) for reader in task.readers]
    return stats + [value if task.live is None else value.masked_fill(~task.live.unsqueeze(-1), 0) for value in values]


def _upstream(reader: Reader, task: Readout, views: dict[int, _View], value: Tensor) -> Tensor:
    """Before the common factor. It is NaN where all of eager's row would be."""
    upstream = 0 if reader.weight is None else task.weights[reader.weight].to(task.dtype).unsqueeze(-1)
    if reader.slope is not None:
        slope = task.weights[reader.slope].to(task.dtype).unsqueeze(-1)
        upstream = upstream + (slope * value).masked_fill(slope == 0, 0.0)
    is_spoilt = value != value
    if reader.partner is not None:
        is_spoilt = views[reader.view].is_spoilt | views[reader.partner].is_spoilt
    return upstream.masked_fill(is_spoilt & (upstream != 0), math.nan)  # type: ignore[union-attr]


def gradient(task: Readout, positions: Tensor, stats: Sequence[Tensor], factor: Tensor | None) -> Tensor:
    """Of the scores, for the task's weights times `factor`. It is not yet rounded."""
    views = _views(task, stats)
    shares: dict[int, list[Tensor]] = {place: [] for place in views}  # multiples of the view's softmax
    terms: dict[int, list[Tensor]] = {place: [] for place in views}
    is_idle: Tensor = True
    for reader, value in zip(task.readers, stats[FIRST_VALUE_COLUMN:], strict=True):
        if not reader.has_gradient:
            continue
        view, upstream = views[reader.view], _upstream(reader, task, views, value)
        is_zero = upstream == 0
        is_idle = is_zero & is_idle
        upstream = upstream if factor is None else (upstream * factor).masked_fill(is_zero, 0.0)
        if reader.statistic in ("logsumexp", "log_prob"):
            shares[reader.view].append(upstream if reader.statistic == "logsumexp" else -upstream)
        if reader.label is not None:
            is_elsewhere = positions != task.labels[reader.label].unsqueeze(-1)
            terms[reader.view].append(upstream.expand(view.logits.shape).masked_fill(is_elsewhere, 0.0))
        if reader.statistic == "log_prob_sum":
            shares[reader.view].append(-upstream * stats[MASS_COLUMN])
            terms[reader.view].append(_weighted(task, upstream))
        if reader.partner is None:
            continue
        partner, p = views[reader.partner], view.softmax_times(upstream)
        if reader.trains_view:
            logs = ((each.logits - each.shift) - each.log_total for each in (view, partner))
            terms[reader.view].append((p * (_log_ratio(reader, *logs) - value)).masked_fill(is_zero, 0.0))
        if reader.trains_partner and partner is not view:
            shares[reader.partner].append(upstream)
            terms[reader.partner].append(-p.masked_fill(is_zero, 0.0))

    for place, multiples in shares.items():
        terms[place][:0] = [views[place].softmax_times(_total(multiples))] if multiples else []
    parts = [
        views[place].through_scaling(_total(each)) for place, each in terms.items() if each and place != OTHER_VIEW
    ]
    is_idle = is_idle if task.live is None else is_idle | ~task.live.unsqueeze(-1)
    return _total(parts or [views[0].softmax_times(0.0)]).masked_fill(is_idle, 0.0)


def _total(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
