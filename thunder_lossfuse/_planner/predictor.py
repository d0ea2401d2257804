"""Guesses what a step will do from what the last steps did. A wrong guess costs only time or memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import StatisticName
from thunder_lossfuse._planner.packing import Request

Shares = dict[Any, float]  # for each statistic, its grad_output in every row, up to one factor


class Predictor:
    def __init__(self) -> None:
        # What readers requested after a call's first reader had swept the logits, by whether the call trains.
        self.later_requests: dict[bool, dict[Request, None]] = {False: {}, True: {}}
        self.shares_backward = False  # the gradient was not a cross-entropy's alone, so that should not prepare it
        # So far, no call has had another reader than one reduced cross-entropy in half precision.
        self.has_only_narrow_losses = True
        # Empty unless the last losses were plain sums of their statistics, so that a gradient can be prepared.
        self.expected_shares: Shares = {}
        self._shares: Shares = {}
        self._repeats = self._misses = 0
        self._on_device: Tensor | None = None

    def observe(self, grad_outputs: Mapping[Any, Tensor], expected: Shares) -> float | None:
        """Returns the factor that turns the `expected` shares into these grad_outputs, if there is one.

        It syncs the host, next to the sync that counts the rows with a gradient.
        """
        bounds = torch.stack([bound for grad in grad_outputs.values() for bound in grad.aminmax()] or [torch.zeros(())])
        lowest, highest = (values := bounds.tolist())[::2], values[1::2]
        if highest and not any(values):  # zeros say nothing of the loss
            return 0.0 if grad_outputs.keys() == expected.keys() else None
        is_even = lowest == highest and all(map(math.isfinite, values))
        found = dict(zip(grad_outputs, lowest, strict=True)) if is_even else {}
        tolerance, unit = 4 * torch.finfo(bounds.dtype).eps, next(filter(None, found.values()), 1.0)
        if _factor(found, self._shares, tolerance) is None:
            self._shares, self._repeats = {key: value / unit for key, value in found.items()}, 0
        self._repeats += is_even
        factor = _factor(found, expected, tolerance)
        self._misses += bool(expected) and factor is None
        # A wrong guess costs two GEMMs and a right one saves one, so back off exponentially after a wrong guess.
        self.expected_shares = self._shares if self._repeats >= 2**self._misses else {}
        return factor

    def expected_on_device(self, like: Tensor) -> Tensor:
        """For a loss of logits in memory, which never syncs: the last grad_output, and the expected one.

        The backward kernel updates both. The second is NaN, for none, until a value repeats.
        """
        if self._on_device is None:
            self._on_device = like.new_ones(2, dtype=torch.float64)
        return self._on_device


def _factor(found: Shares, shares: Shares, tolerance: float) -> float | None:
    if not found or found.keys() != shares.keys():
        return None
    factor = next(found[key] for key, share in shares.items() if share == 1)
    is_multiple = all(math.isclose(found[key], factor * share, rel_tol=tolerance) for key, share in shares.items())
    return factor if is_multiple else None


def of_first_side(request: Request, name: StatisticName) -> Request:
    return Request(name, request.dtype, request.sides[:1])


def mirrored(request: Request) -> Request:
    """The other half of a Jensen-Shannon divergence."""
    return request._replace(sides=request.sides[::-1], trains=request.trains[::-1], mixture=request.mixture[::-1])


def has_one_label(request: Request) -> bool:
    """Such a value can be had from the row's argmax, max and excess, and a dot product."""
    return request.label is not None and request.width is None and request.tangent is None


def _pattern(request: Request) -> Request:
    """All of a request that can be the same in the next step."""
    request = request.map_columns(lambda *_: True)
    sides = tuple(side._replace(teacher=side.teacher and True) for side in request.sides)
    return request._replace(sides=sides, class_weights=request.class_weights and True)


def _like(pattern: Request, asked: Sequence[Request]) -> Request | None:
    """Fills a pattern with the teacher, the temperatures and the labels of these requests, if they have them."""
    if found := next((own for own in (*asked, *map(mirrored, asked)) if _pattern(own) == pattern), None):
        return found
    known = {own: side for request in asked for own, side in zip(_pattern(request).sides, request.sides, strict=True)}
    teacher = next((side.teacher for side in known.values() if side.teacher), None)
    sides = tuple(
        known.get(side) or side._replace(teacher=side.teacher and (teacher or True)) for side in pattern.sides
    )
    is_open = (
        pattern.label or pattern.mixture or pattern.class_weights or any(own is True for side in sides for own in side)
    )
    return None if is_open else pattern._replace(sides=sides)


class Forecast:
    """The predictor's guesses for one call of a deferred head. They do not change while the call lasts."""

    def __init__(self, predictor: Predictor, trains: bool, may_prepare: bool) -> None:
        self.predictor, self._expected = predictor, predictor.later_requests[trains]
        self._later = predictor.later_requests[trains] = {}
        self.shares_backward = may_prepare and predictor.shares_backward
        self.first_asked: Sequence[Request] | None = None  # unknown if the first reader prepares its own gradient
        self.shares = predictor.expected_shares if may_prepare else {}

    def note_later(self, asked: Sequence[Request]) -> None:
        """Has the next call compute these in its first sweep."""
        for request in asked:
            request = of_first_side(request, "argmax") if has_one_label(request) else request._replace(trains=())
            if not (request.label or request.mixture or request.class_weights):
                self._later[_pattern(request)] = None

    def ahead(self, missing: Sequence[Request], is_later: bool, same_sides: bool, vocab_size: int) -> list[Request]:
        """Guesses what later readers will request: what they did last time. On a miss, also the common statistics."""
        found = [_like(pattern, missing) for pattern in self._expected if (pattern.width or 0) <= vocab_size]
        sides = {side for request in missing for side in request.sides}
        ahead = [request for request in found if request and not (same_sides and not sides.issuperset(request.sides))]
        if is_later and _pattern(missing[0]._replace(trains=())) not in self._expected:
            dtype, own = missing[0].dtype, next(side for side in missing[0].sides if side.teacher is None)
            ahead += [Request(name, dtype, (own,)) for name in ("logsumexp", "argmax", "log_prob_sum")]
            ahead.append(Request("cross_entropy", dtype, (own, own)))
        return ahead

    def trained(self, asked: Sequence[Request]) -> dict[Request, float]:
        """Guesses all that will get a gradient, each with its share, from the first reader's requests."""
        self.first_asked = asked
        found = {_like(pattern, asked): share for pattern, share in self.shares.items()}
        return {} if None in found else found  # type: ignore[return-value]

    def observe(self, grad_outputs: Mapping[Request, Tensor], has_prepared: bool) -> float | None:
        """Learns only from a loss that the first reader's requests would have foretold."""
        patterns, asked = {_pattern(request): grad for request, grad in grad_outputs.items()}, self.first_asked
        is_foretold = asked is None or {_like(pattern, asked) for pattern in patterns} == grad_outputs.keys()
        are_distinct = len(patterns) == len(grad_outputs)
        return self.predictor.observe(
            patterns if are_distinct and is_foretold else {}, self.shares if has_prepared else {}
        )
