"""Logits that are joined from those of several heads. Each head serves the rows of a reader that it has."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.tasks import ClassOptions, label_task
from thunder_lossfuse._core.tensors import compute_dtype
from thunder_lossfuse._deferred.head import DeferredHead, Share, Weighted, numbers
from thunder_lossfuse._deferred.readers import ClassLoss
from thunder_lossfuse._planner.packing import Column, Request
from thunder_lossfuse._recognition.derived import joined_shape
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.rows import Reshaping, RowSet, Selecting


class _Piece(NamedTuple):
    """Some rows of the joined logits that are one head's."""

    places: Tensor  # among those rows
    rows: RowSet  # among the head's

    def of(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.places)

    def as_logits(self, logits: Logits) -> Logits:
        meta = torch.empty(*self.rows.shape, logits.root.shape[-1], dtype=logits.root.dtype, device="meta")
        return replace(logits, root=Known(meta), dims=(len(self.rows.shape),), row_maps=tuple(self.rows.maps))


class JoinedHead:
    """It stands in for a `DeferredHead`."""

    split = None

    def __init__(self, parts: Sequence[DeferredHead], dim: int) -> None:
        self._parts, self._dim, self._shape = parts, dim, joined_shape([part.operands for part in parts], dim)
        self.call, self.number, self.columns = parts[0].call, next(numbers), dict[Hashable, Column]()
        self._cuts, self._pieces = dict[tuple[int, int], JoinedHead](), dict[Hashable, dict[DeferredHead, _Piece]]()

    def cut(self, classes: tuple[int, int] | None) -> "JoinedHead":
        if classes and classes not in self._cuts:
            self._cuts[classes] = JoinedHead([part.cut(classes) for part in self._parts], self._dim)
        return self._cuts[classes] if classes else self

    def pieces(self, rows: RowSet) -> dict[DeferredHead, _Piece]:
        """Has only the heads with some of the rows."""
        if rows.key in self._pieces:
            return self._pieces[rows.key]
        inner, joined = math.prod(self._shape[self._dim + 1 : -1]), rows.numbers()
        outer, within = joined // (span := self._shape[self._dim] * inner), joined % span
        pieces, start = self._pieces.setdefault(rows.key, {}), 0
        for part in self._parts:
            shape, size = part.operands.shape[:-1], part.operands.shape[self._dim] * inner
            places = ((start <= within) & (within < start + size)).nonzero().view(-1)
            own, flat = outer[places] * size + (within[places] - start), (math.prod(shape),)
            are_all = own.equal(torch.arange(*flat, device="cpu"))
            maps = (Reshaping(shape, flat), *(() if are_all else [Selecting(flat, (own,))]))
            if len(places):
                pieces[part] = _Piece(places.to(self.call.device), RowSet(shape, maps))
            start += size
        return pieces

    def _in_part(self, part: DeferredHead, column: Column) -> Column:
        piece = self.pieces(column.rows)[part]
        return Column(piece.rows, piece.of(column.values))

    def values(self, asked: Sequence[Request], logits: Logits, valid: Tensor | None) -> list[Tensor]:
        pieces, found = self.pieces(logits.rows), []
        for part, piece in pieces.items():
            in_part = cache(partial(self._in_part, part))
            requests = [request.map_columns(lambda _, column: in_part(column)) for request in asked]  # noqa: B023
            own_valid = None if valid is None else piece.of(valid.reshape(-1))
            found.append(part.values(requests, piece.as_logits(logits), own_valid))
        return [_in_order(pieces, parts) for parts in zip(*found, strict=True)]

    def add(self, share: Share) -> None:
        weighted = share.weighted() or []
        for part in dict.fromkeys(part for _, column in weighted for part in self.pieces(column.rows)):
            part.add(Share(share.reader, partial(self._weighted_in, part, weighted)))

    def _weighted_in(self, part: DeferredHead, weighted: Weighted) -> Weighted:
        in_part = cache(partial(self._in_part, part))
        return [
            (request.map_columns(lambda _, own: in_part(own)), in_part(column))
            for request, column in weighted
            if part in self.pieces(column.rows)
        ]


class JoinedLoss:
    """A cross-entropy over labels. Of a mean, each head prepares the gradient of its own sum."""

    def __init__(
        self, logits: Logits, head: JoinedHead, labels: Tensor, weight: Tensor | None, options: ClassOptions
    ) -> None:
        self._task, self._pieces = label_task(logits.operand.tensor, labels, weight, options), head.pieces(logits.rows)
        loss = replace(options.as_loss(), reduction="sum" if self._task.sums else "none")
        loss = replace(loss, dtype=compute_dtype(options.dtype))
        self._losses = {
            part: ClassLoss(piece.as_logits(logits), part, piece.of(labels.reshape(-1)), weight, loss)
            for part, piece in self._pieces.items()
        }

    def result(self, trains: bool) -> Tensor:
        found, task = [loss.result(trains and any(part.grad_dtypes)) for part, loss in self._losses.items()], self._task
        total = torch.stack(found).sum() if task.sums else _in_order(self._pieces, found).view(task.label.shape)
        return self._divided(total).to(task.dtype)

    def share(self, grad_output: Tensor) -> None:
        for part, loss in self._losses.items():
            own = self._divided(grad_output) if self._task.sums else self._pieces[part].of(grad_output.reshape(-1))
            if any(part.grad_dtypes):
                part.add(Share(self, lambda: None, partial(loss.grads, own)))

    def _divided(self, total: Tensor) -> Tensor:
        return total if self._task.divisor is None else total.to(compute_dtype(total.dtype)) / self._task.divisor


def _in_order(pieces: Mapping[DeferredHead, _Piece], parts: Sequence[Tensor]) -> Tensor:
    """Puts each piece's values in its places."""
    values = torch.cat(list(parts))
    return torch.empty_like(values).index_copy_(0, torch.cat([piece.places for piece in pieces.values()]), values)
