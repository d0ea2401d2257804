"""Logits that another head would give: one whose operands are computed from those of the heads behind them.

That arithmetic is on the small operands, and the front end's own autodiff takes the gradients back through it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_lossfuse._core.query import Head, Scaling, are_linear
from thunder_lossfuse._core.statistics import scaled
from thunder_lossfuse._core.tensors import (
    Shape,
    Tensor,
    are_static,
    cast,
    compute_dtype,
    detached,
    reshape,
    torch_dtype,
)
from thunder_lossfuse._recognition.layers import additions_to, of_classes, why_not_in_chunks
from thunder_lossfuse._recognition.logits import Logits, logits_of
from thunder_lossfuse._recognition.records import Derivation, Kind, Known, Linear, Refusal, rule
from thunder_lossfuse._recognition.rows import forwards

_JOINED = "they are edited or joined after a stack or a cat. Do that to each part first"
_TEMPERATURE = (
    "a tensor scales them that cannot go into the hidden states, as after a cap, in fp16, or with a value for each row "
    "beside a bias. Scale them last"
)


class Later(NamedTuple):
    """A step after the derived logits. A cast gives them the result's dtype, and a view its shape."""

    kind: Kind
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Derived:
    """The tensor is the logits of other heads, joined and then passed through the `steps`."""

    derivation: Derivation
    sources: tuple[Logits, ...]
    make: Callable[..., Sequence[Head]]  # takes each source's head, as `of_operand` gives it
    steps: tuple[Later, ...]
    constants: tuple[Known, ...] = ()  # the other tensors that `make` reads

    def heads(self, roots: Sequence[Head]) -> Sequence[Head]:
        """Takes the head of each source's root."""
        return self.make(*map(of_operand, roots, self.sources))

    @property
    def row_scales(self) -> list[Known]:
        return [source.row_scale.factor for source in self.sources if source.row_scale]


def is_scalar(known: Known) -> bool:
    return are_static(*known.shape) and math.prod(known.shape) == 1


def layer_behind(known: object) -> Logits | Refusal | None:
    """Restates the tensor on a layer's result, if the steps between allow that a head is derived from it."""
    logits = logits_of(known)
    if logits is None or not (linear := logits.root.linear) or logits.operand.ndim < 2:
        return None
    if why_not_in_chunks(linear, logits.root, knows_gradients=True):
        return None
    if linear.is_joined:
        return Refusal(_JOINED)
    if logits.row_scale:
        is_linear = logits.scaling.cap is None and are_linear(linear.edits)
        suits_bias = linear.bias is None or is_scalar(logits.row_scale.factor)
        may_overflow = logits.root.dtype is torch.float16 is not logits.row_scale.result.dtype
        if may_overflow or not (is_linear and suits_bias):
            return Refusal(_TEMPERATURE)
    return logits


def with_scalar_in_hidden(known: Known) -> Derived | None:
    """A similarity matrix times a tensor, as in CLIP. As a plain head, its loss takes the quickest path."""
    logits = layer_behind(known)
    if not isinstance(logits, Logits) or not logits.row_scale or not (linear := logits.root.linear) or linear.bias:
        return None
    if not is_scalar(logits.row_scale.factor) or not logits.rows.are_all:
        return None
    derivation = derivation_of("temperature", [logits], edits=(linear.edits,))
    return Derived(derivation, (logits,), lambda head: [head], steps_after(known, logits))


def derivation_of(name: str, sources: Sequence[Logits], **fields: Any) -> Derivation:
    names = []
    for source in sources:
        assert source.root.linear
        names += [*additions_to(source.root.linear), *["temperature"] * bool(source.row_scale)]
    return Derivation(tuple(dict.fromkeys([*names, name])), sources[0].root.dtype, **fields)


def steps_after(result: Known, source: Logits, scaling: Scaling | None = None) -> tuple[Later, ...]:
    """Returns the steps that take the derived logits to the result. By default they have the source's scaling."""
    scaling = scaling or source.scaling
    steps = [] if result.dtype is source.root.dtype else [Later(Kind.UPCAST)]
    if scaling.cap is not None:
        cap, factor = (Kind.SIGMOID, 2) if source.is_sigmoid else (Kind.TANH, 1)
        return *steps, Later(Kind.SCALE, factor * scaling.scale), Later(cap), Later(Kind.SCALE, factor * scaling.cap)
    return tuple(steps) if scaling.scale == 1 else (*steps, Later(Kind.SCALE, scaling.scale))


def of_operand(head: Head, logits: Logits) -> Head:
    """Gives the root's head the operand's rows and classes, and its row scale. The scaling is left pending."""
    if logits.is_detached or logits.root.is_detached:
        head = head.map_rows(detached).map_classes(detached)
    head = of_classes(head, logits.classes).map_rows(logits.to_operand_rows)
    if logits.row_scale is None:
        return head
    factors = logits.row_scale.values(head.hidden, compute_dtype(logits.root.dtype))
    factors = factors if logits.trains_row_scale else detached(factors)
    if head.bias is not None:  # all rows have the same factor
        head = head._replace(bias=times(head.bias, reshape(factors, (-1,))[:1]))
    column = forwards(logits.maps_around_row_scale[1], factors).unsqueeze(-1)
    return head.map_rows(lambda hidden: times(hidden, column))


def times(operand: Tensor, factors: Tensor) -> Tensor:
    """The factors are wide, and no scalar, so only the product is rounded."""
    return cast(operand * factors, torch_dtype(operand))


def logits_at(head: Head, labels: Tensor, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    """Takes a dot product for each row, in `dtype`. The head has no tanh, and replaces no entries."""
    terms = [] if head.bias is None else [cast(head.bias[labels], dtype)]
    for hidden, weight in ((head.hidden, head.weight), (head.adapter_hidden, head.adapter_weight)):
        if weight is not None:
            terms.append((cast(hidden, dtype) * cast(weight[labels], dtype)).sum(-1))
    return scaled(sum(terms[1:], terms[0]), scaling)


def joined_shape(heads: Sequence[Head], dim: int) -> Shape:
    shape = list(heads[0].shape)
    if heads[1:]:
        shape[dim] = sum(head.shape[dim] for head in heads)
    return tuple(shape)


@rule("lossfuse_derived")
def as_linear(result: Known, heads: Sequence[Sequence[Known | None]], derivation: Derivation) -> Linear:
    """The result of the derived heads, which a front end makes up."""
    first = Head(*heads[0])
    tensors = tuple(Head(*[known and known.tensor for known in head]) for head in heads)
    return Linear(result, first.hidden, first.weight, False, first.bias, derivation=derivation, heads=tensors)
