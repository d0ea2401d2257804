"""What can be known of a tensor. The tensors are a front end's own, traced or real, and are never read here."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunder_lossfuse._core.query import UNSCALED, Scaling, StatisticName
from thunder_lossfuse._core.tensors import Bounds, Dims, Shape, Tensor, in_each_row, is_detached, log, torch_dtype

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
    place: int = 0  # among its operation's results
    step: "Step | None" = None
    linear: "Linear | None" = None
    terms: "Terms | None" = None
    mixture: "Mixture | None" = None
    reader: "Reader | None" = None
    row_numbers: "RowNumbers | None" = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @cached_property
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
    SELECTION = "mask"
    FILL = "masked rows"  # in place of a selection: the rows that it leaves out stay, and any values will do there
    SCALE = "scale"
    ROW_SCALE = "temperature"  # by a tensor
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
SOME_ROWS = (Kind.INDEX, Kind.SELECTION, Kind.FILL)
SOFTMAXES = (Kind.SOFTMAX, Kind.LOG_SOFTMAX)
# What may stand between a linear layer and the softmax of its logits.
ADJUSTMENTS = (*VIEWS, *SOME_ROWS, Kind.UPCAST, Kind.DOWNCAST, Kind.SCALE, Kind.ROW_SCALE, Kind.TANH)


@dataclass(frozen=True)
class Step:
    """The tensor is made from another by an operation that a loss may do itself."""

    kind: Kind
    source: Known
    dims: Dims = ()  # of a softmax, its classes; of a view, the source's dimension for each of the result's
    bounds: Bounds | None = None  # of a slice, unless it skips elements or has a symbolic size
    scaling: Scaling | None = UNSCALED  # of a scale or a softmax; None if the factor is no ordinary constant
    other: Any = None  # what is subtracted, the factor of a row scale, the indices of a selection, or a fill's mask
    divides: bool = False


class Chosen(NamedTuple):
    """An index by a mask, as the indices of its true elements. Only an eager front end has those."""

    indices: tuple[Tensor, ...]


@dataclass(frozen=True)
class Linear:
    """The tensor is the result of a linear layer."""

    product: Known  # from before a bias that is added separately
    hidden: Known
    weight: Known
    is_transposed: bool  # the weight is H×V
    bias: Known | None = None
    adapters: tuple[tuple["Linear", float], ...] = ()  # whose results are added, each times its number
    skipped: tuple[Known, ...] = ()  # the tensors that are added up


class RowNumbers:
    """The tensor is 0, 1, 2 and so on."""


@dataclass(frozen=True, eq=False)
class Part:
    """A softmax times a weight, whose logarithm is a number plus some terms."""

    logits: "Logits"
    number: float = 0.0
    terms: tuple[tuple[Known, int, bool], ...] = ()  # a tensor, its sign, and whether it is a logarithm already

    @property
    def weight(self) -> Hashable:
        """Parts with equal ones have the same weight, if their operands have the same shape."""
        return self.number, self.terms

    @property
    def tensors(self) -> list[Known]:
        return [tensor for tensor, *_ in self.terms]

    def log_weights(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """For each of the operand's rows."""
        rows = self.logits.operand.shape[:-1]
        total = in_each_row(like, self.number, rows, dtype)
        for tensor, sign, is_logarithm in self.terms:
            values = in_each_row(like, tensor.tensor, rows, dtype)
            values = values if is_logarithm else log(values)
            total = total + values if sign > 0 else total - values
        return total


@dataclass(frozen=True, eq=False)
class Mixture:
    """The tensor is the sum of one or two weighted softmaxes, or the logarithm of that."""

    parts: tuple[Part, ...]
    is_logarithm: bool
    stacked_in: int | None = None  # the dimension along which the parts' logarithms lie, not summed yet


@dataclass(frozen=True, eq=False)
class RowValue:
    """A statistic of each row of some logits p. A divergence compares them with q."""

    name: StatisticName
    p: "Logits"
    q: "Logits | None" = None
    width: int | None = None  # if it has several values, at as many labels or at the top classes
    is_at_top: bool = False
    parts: tuple[Part, ...] = ()  # of a mixture: p's and q's
    tangent: int | None = None  # asks for the derivative by the row scale of p (0) or of q (1)

    @property
    def is_labelled(self) -> bool:
        return self.name in ("logit", "log_prob") and not self.is_at_top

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


class BoundReader(NamedTuple):
    """A reader with its labels, which are for the rows of its own operand."""

    finish: Callable[..., Tensor]  # computes the reader's result from its values, in any shape and dtype
    label: Tensor | None = None
    valid: Tensor | None = None  # which rows are not ignored


@dataclass(frozen=True, eq=False)
class Reader:
    """The tensor depends on logits only through statistics of their rows."""

    name: str  # for `explain`
    result: Known
    values: tuple[RowValue, ...]
    bind: Callable[[], BoundReader]  # it may compute on the labels, so a front end calls it only if it fuses
    own_constants: tuple[Known, ...] = ()
    own_skipped: tuple[Known, ...] = ()
    class_weights: Known | None = None

    @property
    def constants(self) -> list[Known]:
        """Its operands beside the logits."""
        factors = (each.row_scale.factor for each in self.logits if each.row_scale)
        return [*self.own_constants, *factors, *self.mixture_weights]

    @property
    def dtype(self) -> torch.dtype:
        """Of its statistics."""
        tensors = *self.skipped, self.result, *(each.root for each in self.logits)
        return torch.float64 if any(each.dtype is torch.float64 for each in tensors) else torch.float32

    @property
    def mixture_weights(self) -> list[Known]:
        return [each for value in self.values for part in value.parts for each in part.tensors]

    @property
    def logits(self) -> list["Logits"]:
        return [each for value in self.values for each in value.logits]

    @property
    def skipped(self) -> list[Known]:
        """The N×V tensors that a readout never makes."""
        return [*self.own_skipped, *(known for logits in self.logits for known in logits.skipped)]
