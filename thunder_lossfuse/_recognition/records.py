"""What can be known of a tensor. The tensors are a front end's own, traced or real, and are never read here."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from thunder_lossfuse._core.tasks import UNSCALED, Bounds, Dims, Scaling, Shape, StatisticName, Tensor
from thunder_lossfuse._core.tensors import is_detached, torch_dtype

if TYPE_CHECKING:
    from thunder_lossfuse._recognition.logits import Logits


class Refusal(NamedTuple):
    reason: str  # why a linear layer stays separate from its loss, and what the user can do

    def of(self, tensor: Tensor) -> "Known":
        """All that is known of the result."""
        return Known(tensor, is_detached(tensor), self.reason)


@dataclass(frozen=True, eq=False, repr=False)
class Known:
    """A tensor, and the facts about it. Several may hold at once: `log_p * 0.1` is both a step and terms."""

    tensor: Tensor
    is_detached: bool = False  # no gradient passes from it to what it was made from
    obstacle: str = "the logits are an input"  # the reason to give if a loss cannot look behind it
    step: "Step | None" = None
    linear: "Linear | None" = None
    terms: "Terms | None" = None
    reader: "Reader | None" = None
    row_numbers: "RowNumbers | None" = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.tensor)

    @property
    def is_product(self) -> bool:
        """Whether it comes straight from a linear layer's matrix product."""
        return self.linear is not None and self.linear.product.tensor is self.tensor

    def before(self, *kinds: "Kind") -> "Known | None":
        """The tensor that a step of one of these kinds made it from."""
        return self.step.source if self.step and self.step.kind in kinds else None


class Kind(enum.Enum):
    """The values are the names that `explain` shows."""

    SAME = "same"  # the same values in the same shape
    UPCAST = "upcast"
    DOWNCAST = "downcast"
    RESHAPE = "view"
    PERMUTE = "transpose"
    SLICE = "slice"
    INDEX = "index"  # a slice that also drops dimensions
    SCALE = "scale"
    TANH = "soft cap"
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log_softmax"
    # These matter only as parts of a longer spelling.
    EXP = "exp"
    LOG = "log"
    NEGATION = "neg"
    UNSQUEEZE = "unsqueeze"
    NORMALIZATION = "z - logsumexp(z)"
    LOG_RATIO = "log p - log q"


VIEWS = (Kind.SAME, Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE)
SOFTMAXES = (Kind.SOFTMAX, Kind.LOG_SOFTMAX)
# What may stand between a linear layer and the softmax of its logits.
ADJUSTMENTS = (*VIEWS, Kind.INDEX, Kind.UPCAST, Kind.DOWNCAST, Kind.SCALE, Kind.TANH)


@dataclass(frozen=True)
class Step:
    """The tensor is made from another by an operation that a loss may do itself."""

    kind: Kind
    source: Known
    dims: Dims = ()  # of a softmax, its classes; of a view, the source's dimension for each of the result's
    bounds: Bounds | None = None  # of a slice, unless it skips elements or has a symbolic size
    scaling: Scaling | None = UNSCALED  # of a scale or a softmax; None if the factor is no ordinary constant
    subtracted: Known | None = None


@dataclass(frozen=True)
class Linear:
    """The tensor is the result of a linear layer."""

    product: Known  # from before a bias that is added separately
    hidden: Known
    weight: Known
    is_transposed: bool  # the weight is H×V
    bias: Known | None = None


class RowNumbers:
    """The tensor is 0, 1, 2 and so on."""


@dataclass(frozen=True, eq=False)
class RowValue:
    """A statistic of each row of some logits p. A divergence compares them with q."""

    name: StatisticName
    p: "Logits"
    q: "Logits | None" = None

    @property
    def logits(self) -> list["Logits"]:
        return [self.p, self.q] if self.q else [self.p]


@dataclass(frozen=True, eq=False)
class Terms:
    """The tensor has a term for each class, and each row's sum of them is a formula of the row's statistics."""

    values: tuple[RowValue, ...]
    formula: Callable[..., Tensor] = lambda value: value  # its arguments keep a last dimension of size 1
    constants: tuple[Known, ...] = ()  # the other tensors that the formula reads
    skipped: tuple[Known, ...] = ()  # the tensors between the logits and the terms
    is_detached: bool = False  # one of those stops the gradient, which the formula would not

    def through(self, later: Known) -> "Terms":
        return replace(self, skipped=(*self.skipped, later), is_detached=self.is_detached or later.is_detached)

    def then(self, function: Callable[[Tensor], Tensor], *constants: Known) -> "Terms":
        formula, constants = self.formula, self.constants + constants
        return replace(self, formula=lambda *values: function(formula(*values)), constants=constants)


class Request(NamedTuple):
    """What a reader asks of a readout, for the rows of its own operand."""

    finish: Callable[..., Tensor]  # computes the reader's result from its values, in any shape and dtype
    label: Tensor | None = None
    valid: Tensor | None = None  # which rows are not ignored


@dataclass(frozen=True, eq=False)
class Reader:
    """The tensor depends on logits only through statistics of their rows."""

    name: str  # for `explain`
    result: Known
    values: tuple[RowValue, ...]
    request: Callable[[], Request]  # it may compute on the labels, so a front end calls it only if it fuses
    constants: tuple[Known, ...] = ()  # its other operands
    own_skipped: tuple[Known, ...] = ()
    class_weights: Known | None = None

    @property
    def logits(self) -> list["Logits"]:
        return [each for value in self.values for each in value.logits]

    @property
    def skipped(self) -> list[Known]:
        """The N×V tensors that a readout never makes."""
        return [*self.own_skipped, *(known for logits in self.logits for known in logits.skipped)]
