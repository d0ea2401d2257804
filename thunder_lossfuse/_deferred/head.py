"""Logits that are never whole: their readers share the sweeps of the forward pass, and one backward pass."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.query import CLASS_VALUED, NO_GRADS, Edits, Head, Readout
from thunder_lossfuse._core.report import WalkLog
from thunder_lossfuse._core.statistics import scaled
from thunder_lossfuse._core.tensors import cast, compute_dtype, within
from thunder_lossfuse._deferred import gradients, label_grads
from thunder_lossfuse._deferred.call import HeadCall
from thunder_lossfuse._deferred.vectors import in_all_rows, in_rows, summed, take
from thunder_lossfuse._head import passes, ranks, shards
from thunder_lossfuse._head.gemms import logits_at
from thunder_lossfuse._planner.packing import Column, Group, Request, pack
from thunder_lossfuse._planner.predictor import Forecast, has_one_label, mirrored, of_first_side
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._recognition.layers import of_classes, with_adapters
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.rows import RowSet

Weighted = list[tuple[Request, Column]]  # each with its grad_output
numbers = itertools.count(1)  # name teachers in keys, which must not keep them alive


@dataclass
class Share:
    """What one reader adds to the gradient. `weighted` gives None if a readout cannot stand in for `alone`."""

    reader: object
    weighted: Callable[[], Weighted | None]
    alone: Callable[[float], Head] | None = None  # quicker, if no other reader has a share; it takes a factor
    is_first_class_loss: bool = False


class _Guess(NamedTuple):
    """A gradient that the first sweep has prepared."""

    requests: Collection[Request]
    rows: RowSet
    backward: Callable[[Tensor], Head]


@dataclass(eq=False)
class DeferredHead:
    call: HeadCall
    bias: Tensor | None = None  # that the program has added to the call's result
    trains_bias: bool = False
    adapters: Sequence[tuple["DeferredHead", float]] = ()  # whose logits it has added, each times its number
    classes: tuple[int, int] | None = None  # to which it has cut them
    derived: tuple[Head, Head] | None = None  # its operands and their gradients' dtypes, in place of the call's
    edits: Edits | None = None
    own_forecast: Forecast | None = None

    def __post_init__(self) -> None:
        self.number, self.has_class_loss, self.forecast = next(numbers), False, self.own_forecast or self.call.forecast
        self.columns: dict[Hashable, Column] = {}  # row scales and weights of mixtures, by what they are made from
        self.readers: list[Logits] = []  # so far
        self._read_rows, self._indexed_readers = set[Hashable](), 0  # None stands for all rows
        self._known: dict[Hashable, Tensor] = {}  # by the rows that were swept, and the request
        self._shares: dict[int, list[Share]] = {}  # by the backward pass
        self._ready: dict[int, list[Head]] = {}
        self._cuts: dict[tuple[int, int], DeferredHead] = {}
        self._guess: _Guess | None = None
        self._saved: dict[Hashable, Tensor] = {}  # by a sweep that may have kept its exponentials, with keys as above
        self.operands, self.grad_dtypes = self.derived or (self.call.operands, self.call.grad_dtypes)
        self.split, self.vocab_size = self.call.split, (self.operands if self.derived else self.call).shape[-1]
        if self.bias is not None:
            self.operands = self.operands._replace(bias=self.bias)
            self.grad_dtypes = self.grad_dtypes._replace(bias=self.bias.dtype if self.trains_bias else None)
        if self.adapters:
            dtype, adapters = self.operands.hidden.dtype, [(self._beside(head), scale) for head, scale in self.adapters]
            self.operands = with_adapters(self.operands, adapters).to(dtype)
            for name in ("hidden", "weight"):
                wanted = {getattr(head.grad_dtypes, name) for head, _ in self.adapters} - {None}
                common = (dtype if wanted == {dtype} else compute_dtype(dtype)) if wanted else None
                self.grad_dtypes = self.grad_dtypes._replace(**{f"adapter_{name}": common})
        if self.classes:
            self.split, self.own_classes = self.split.cut(*self.classes) if self.split else (None, self.classes)
            self.operands = of_classes(self.operands, self.own_classes)
            self.vocab_size = self.classes[1] - self.classes[0]

    @cached_property
    def walks(self) -> WalkLog:
        self.call.log.heads.append(log := WalkLog(math.prod(self.operands.shape[:-1])))
        return log

    def _beside(self, adapter: "DeferredHead") -> Head:
        if self.split and not adapter.split:
            return adapter.operands.map_classes(itemgetter(self.split.own))
        return adapter.operands

    def cut(self, classes: tuple[int, int] | None) -> "DeferredHead":
        """Returns the head of some of its classes, whose gradients it collects."""
        if classes and classes not in self._cuts:
            self._cuts[classes] = replace(self, classes=classes)
        return self._cuts[classes] if classes else self

    def has_read(self, rows: RowSet) -> bool:
        """Whether a sweep for an earlier reader has passed these rows."""
        for logits in self.readers[self._indexed_readers :]:  # each once, or a loop would take quadratic time
            self._read_rows.add(logits.rows.key if _are_few(logits.rows) else None)
        self._indexed_readers = len(self.readers)
        return None in self._read_rows or (_are_few(rows) and rows.key in self._read_rows)

    def values(self, asked: Sequence[Request], logits: Logits, valid: Tensor | None) -> list[Tensor]:
        """Returns each request's values in the rows of `logits`. The reader ignores those that are not `valid`."""
        rows, is_first, forecast = logits.rows, not self.readers, self.forecast
        if self.split:
            ranks.meet(self.split)
        is_later = self.has_read(rows)
        self.readers.append(logits)
        self.call.log.predictor.has_only_narrow_losses = False
        if is_later:
            forecast.note_later(asked)
        found = {request: self._recalled(request, rows) for request in asked}
        if missing := [request for request, values in found.items() if values is None]:
            swept = rows if _are_few(rows) else RowSet(rows.shape)
            guessed = forecast.trained(asked) if is_first and swept is not rows else {}
            ahead = forecast.ahead(missing, is_later, swept is rows, self.vocab_size)
            is_for_one = not (is_later or ahead or guessed or any(own.mixture or own.name == "top" for own in asked))
            mask = valid if is_for_one else None
            if is_for_one and (mask is not None or swept.count != rows.count):
                mask = torch.ones(rows.count, dtype=torch.bool, device=self.call.device) if mask is None else mask
                mask = in_rows(swept, [Column(rows, mask.reshape(-1))])
            elif swept is not rows and missing[0].sides[0].teacher is None:  # it costs nothing
                ahead.append(of_first_side(missing[0], "logsumexp"))
            ahead += [mirrored(request) for request in missing if request.mixture and request.tangent is None]
            for request, values in self._swept(missing, ahead, guessed, rows, swept, mask):
                found[request] = values if swept is rows else take(rows, values)
        return [values.clone(memory_format=torch.contiguous_format) for values in map(found.__getitem__, asked)]  # type: ignore[union-attr]

    def _swept(
        self,
        missing: Sequence[Request],
        ahead: Sequence[Request],
        guessed: Mapping[Request, float],
        rows: RowSet,
        swept: RowSet,
        mask: Tensor | None,
    ) -> Iterator[tuple[Request, Tensor]]:
        """Yields the `missing` values. Without a mask, it keeps all that it computes for later readers."""
        requests = {_key(request): request._replace(trains=()) for request in (*missing, *ahead)}
        requests |= {_key(request): request for request in guessed}
        wanted = {requests[_key(request)]: request for request in missing}
        for group in pack(requests.values()):
            if wanted.keys().isdisjoint(group.places):
                continue
            prepares = bool(guessed) and guessed.keys() <= group.places.keys()
            keeper = None if prepares else self._keeper(group, missing)
            readout = self._readout(group, swept, trains=prepares or keeper is not None)._replace(valid=mask)
            if prepares:
                weights = tuple(self._evenly(own, guessed[own], rows, swept) for own in group.places if own in guessed)
                readout = readout._replace(query=replace(readout.query, is_summed=True), weights=weights)
                row_stats, saved, prepared = passes.forward(readout)
                backward = partial(passes.backward, readout, saved=saved, prepared=prepared)
                self._guess = _Guess(guessed.keys(), rows, backward)
            elif keeper:
                row_stats, self._saved[swept.key, _key(keeper)], _ = passes.forward(readout)
            else:
                row_stats = passes.row_stats(readout)
            values = group.query.values(row_stats)
            for request, place in group.places.items():
                own = values[place].long() if request.name in CLASS_VALUED else values[place]
                if mask is None and request.label is None and request.class_weights is None:
                    self._known[swept.key, _key(request)] = own
                if mask is None and request.name == "argmax":
                    softmax = 2 * group.query.statistics[place].p
                    self._known[swept.key, _key(request._replace(name="logit"))] = row_stats[:, softmax : softmax + 2]
                if request in wanted:
                    yield wanted[request], own

    def _keeper(self, group: Group, missing: Sequence[Request]) -> Request | None:
        """Returns the log-probability for whose gradient a `memory_budget` lets this sweep keep its exponentials."""
        call, first = self.call, missing[0]
        may_keep = call.memory_budget and self.grad_dtypes.weight and call.trains and call.saved_tensor_hooks is None
        is_trained = first.name == "log_prob" and any(first.trains) and _key(first) in map(_key, group.places)
        return first if may_keep and is_trained else None

    def _evenly(self, request: Request, share: float, rows: RowSet, swept: RowSet) -> Tensor:
        """Returns grad_outputs for the swept rows: the share for each of the request's values, and otherwise 0."""
        shape = (rows.count, request.width) if request.width else (rows.count,)
        return in_rows(swept, [Column(rows, torch.full(shape, share, dtype=request.dtype, device=self.call.device))])

    def _recalled(self, request: Request, rows: RowSet) -> Tensor | None:
        """Returns what an earlier sweep has found. A logit without a label stands for the max and the excess."""
        if not self._known:
            return None
        if has_one_label(request) and not self.edits:
            argmax, stats = (self._recalled(of_first_side(request, name), rows) for name in ("argmax", "logit"))
            return None if argmax is None or stats is None else self._at_label(request, argmax, *stats.unbind(1))
        if (values := self._known.get((rows.key, _key(request)))) is not None:
            return values
        values = self._known.get((RowSet(rows.shape).key, _key(request)))
        return None if values is None else take(rows, values)

    def _at_label(self, request: Request, argmax: Tensor, row_max: Tensor, excess: Tensor) -> Tensor:
        """Takes a dot product for each row, in place of a sweep."""
        (side,), rows, label = request.sides, request.label.rows, request.label.values
        inside, in_range = within(label, self.vocab_size)
        at_labels = partial(shards.logits_at, self.split) if self.split else logits_at
        logit = scaled(at_labels(self.in_rows(rows), inside, self.call.memory_budget).to(request.dtype), side.scaling)
        logit = logit if side.row_scale is None else logit * in_rows(rows, [side.row_scale])
        # It may round otherwise than the GEMM did, which a confident label's tiny loss would not survive.
        logit = row_max.where(label == argmax, logit.clamp(max=row_max.nan_to_num(torch.inf))).where(
            in_range, torch.nan
        )
        return logit if request.name == "logit" else (logit - row_max) - excess.log1p()

    def in_rows(self, rows: RowSet) -> Head:
        return self.operands.map_rows(lambda hidden: take(rows, hidden.flatten(0, -2)))

    def _readout(self, group: Group, rows: RowSet, trains: bool = True) -> Readout:
        query = replace(
            group.query,
            operand_dtype=self.operands.hidden.dtype,
            grad_dtypes=self.grad_dtypes if trains else None,
            memory_budget=self.call.memory_budget,
            precision=self.call.log.precision,
            needs_row_max=any(request.name == "argmax" for request in group.places),
            log=self.walks,
            split=self.split,
            edits=self.edits,
            widens_logits=bool(self.edits or getattr(group.teacher, "edits", None)),
        )
        labels = tuple(in_rows(rows, lane) for lane in group.labels)
        constants = tuple(in_rows(rows, lane, filler=1) for lane in group.constants)
        teacher, class_weights = group.teacher and group.teacher.in_rows(rows), group.class_weights
        return Readout(
            query, self.in_rows(rows), teacher, labels, (), constants, None, class_weights and class_weights.tensor
        )

    def add(self, share: Share) -> None:
        """Each reader's node calls this. Autograd runs the head's own node after all of them."""
        self._shares.setdefault(torch_internals.backward_pass(), []).append(share)

    def add_ready(self, grads: Head) -> None:
        if any(self.grad_dtypes):  # or no node would collect them
            self._ready.setdefault(torch_internals.backward_pass(), []).append(grads)

    def grads(self) -> list[Head]:
        """Returns parts of the gradient, which add up to the shares of this backward pass."""
        shares = self._shares.pop(torch_internals.backward_pass(), [])
        parts, together = self._ready.pop(torch_internals.backward_pass(), []), defaultdict[Request, list[Column]](list)
        flow = gradients.flows.get(torch_internals.backward_pass())
        for share in shares:
            if not (factor := flow.share_of(share.reader) if flow else 1.0):
                continue
            self.forecast.predictor.shares_backward = len(shares) > 1 or not share.is_first_class_loss
            weighted = None if share.alone and len(shares) == 1 else share.weighted()
            parts += [share.alone(factor)] if share.alone and weighted is None else []
            for request, column in weighted or ():
                together[request].append(column if factor == 1 else Column(column.rows, column.values * factor))
        if self.has_class_loss and True not in [share.is_first_class_loss for share in shares]:
            self.forecast.first_asked = ()  # the program does not use that loss
        for cut in self._cuts.values():
            pad = partial(_padded, (cut.own_classes[0], self.operands.shape[-1] - cut.own_classes[1]))
            parts += [grads.map_classes(pad) for grads in cut.grads()]
        if together and not (self.split or self.edits) and all(map(label_grads.is_one_logit, together)):
            return [*parts, label_grads.of(self.operands, self.grad_dtypes, together)]
        return [*parts, self._grads_together(together)] if together else parts

    def _grads_together(self, together: Mapping[Request, Sequence[Column]]) -> Head:
        groups, guess, total = pack(together), self._guess, None
        self._guess = guess if torch_internals.keeps_graph() else None
        for group in groups:
            by_place = defaultdict[int, list[Column]](list)
            for request, place in group.places.items():
                by_place[place] += together[request]
            rows, *others = (column.rows for columns in by_place.values() for column in columns)
            are_alike = all(other.key == rows.key for other in others)
            swept = rows if are_alike and _are_few(rows) else RowSet(rows.shape)
            weights = tuple(summed(swept, columns) for columns in by_place.values())
            if len(groups) == 1 and are_alike and swept is not rows:
                is_expected = guess and guess.rows.key == rows.key and guess.requests == together.keys()
                factor = self.forecast.observe(
                    {request: take(rows, weights[at]) for request, at in group.places.items()}, guess is not None
                )
                if guess and is_expected and factor is not None:
                    return guess.backward(weights[0].new_full((), factor)).map_rows(self._unflattened)
            elif group is groups[0]:
                self.forecast.observe({}, guess is not None)
            guess = None  # frees what it has prepared
            saved = self._saved.pop((swept.key, *map(_key, together)), None)
            grads = passes.backward(self._readout(group, swept)._replace(weights=weights), None, saved)
            grads = grads.map_rows(lambda grad: self._unflattened(in_all_rows([Column(swept, grad)])))  # noqa: B023
            # Each sum in half precision would round.
            total = Head(*map(_accumulated, total or NO_GRADS, grads, repeat(len(groups) > 2)))
        return total or NO_GRADS

    def _unflattened(self, grad: Tensor) -> Tensor:
        return grad.view(*self.operands.shape[:-1], -1)


def total(parts: Sequence[Head]) -> Head:
    """Adds up each operand's gradients."""
    given = ([grad for grad in grads if grad is not None] for grads in zip(*parts, strict=True))
    return Head(*[reduce(torch.add, grads) if grads else None for grads in given])


def _accumulated(total: Tensor | None, grad: Tensor | None, widens: bool) -> Tensor | None:
    if total is None or grad is None:
        return cast(grad, compute_dtype(grad.dtype)) if widens and grad is not None else grad
    return total.add_(grad)


def _padded(margins: tuple[int, int], grad: Tensor) -> Tensor:
    return F.pad(grad, (*[0, 0] * (grad.ndim - 1), *margins))


def _are_few(rows: RowSet) -> bool:
    return 2 * rows.count <= rows.total


def _key(request: Request) -> Hashable:
    """Requests with the same one have the same values."""
    sides = [side._replace(teacher=side.teacher.number) if side.teacher else side for side in request.sides]
    return request._replace(sides=tuple(sides), trains=())
