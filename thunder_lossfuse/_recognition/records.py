"""What can be known of a tensor, and the register of the rules that find it out.

The tensors are a front end's own, traced or real, and are never read here.
"""

import enum
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from thunder_lossfuse._core.query import UNSCALED, Edits, Head, Scaling, are_linear
from thunder_lossfuse._core.tensors import FLOATS, Bounds, Dims, Shape, Tensor, is_detached, is_empty, torch_dtype

_Fact = TypeVar("_Fact")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])
# By the name of a torch function or method. The losses of `signatures` have the prefix "lossfuse_".
RULES: dict[str, list[Callable[..., Any]]] = defaultdict(list)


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
    facts: tuple[object, ...] = ()  # the others, such as those in `values`

    def fact(self, kind: type[_Fact]) -> _Fact | None:
        found = [fact for fact in self.facts if isinstance(fact, kind)]
        return found[-1] if found else None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.tensor)

    @cached_property
    def is_matrix(self) -> bool:
        """One row of a matrix counts too."""
        has_rows = self.ndim > 1 or (self.ndim == 1 and self.step is not None and self.step.source.is_matrix)
        return self.dtype in FLOATS and has_rows and not is_empty(self.shape)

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
    SIGMOID = "sigmoid cap"
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log_softmax"
    # These matter only as parts of a longer spelling.
    EXP = "exp"
    LOG = "log"
    NEGATION = "neg"
    NORMALIZATION = "z - logsumexp(z)"
    LOG_RATIO = "log p - log q"


VIEWS = (Kind.SAME, Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE)
SOME_ROWS = (Kind.INDEX, Kind.SELECTION, Kind.FILL)
SOFTMAXES = (Kind.SOFTMAX, Kind.LOG_SOFTMAX)
CAPS = (Kind.TANH, Kind.SIGMOID)
# What may stand between a linear layer and the softmax of its logits.
ADJUSTMENTS = (*VIEWS, *SOME_ROWS, Kind.UPCAST, Kind.DOWNCAST, Kind.SCALE, Kind.ROW_SCALE, *CAPS)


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
class Derivation:
    """All but the operands of heads that are derived from others. Their logits are joined along `dim`."""

    names: tuple[str, ...]  # of the operations, for `explain`
    dtype: torch.dtype  # of the GEMMs
    edits: tuple[Edits | None, ...] = (None,)  # of each head
    dim: int = 0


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
    derivation: Derivation | None = None
    heads: tuple[Head, ...] = ()  # of a derivation, where the front end does not keep them itself

    @property
    def edits(self) -> Edits | None:
        return self.derivation.edits[0] if self.derivation else None

    @property
    def is_joined(self) -> bool:
        return self.derivation is not None and len(self.derivation.edits) > 1

    @property
    def may_teach(self) -> bool:
        """A teacher's logits come from one GEMM, and nothing else."""
        return not self.is_joined and are_linear(self.edits)


class RowNumbers:
    """The tensor is 0, 1, 2 and so on."""


class Diagonal:
    """The tensor is a matrix whose diagonal alone is not 0."""


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Enters a function for these operations. It takes the result and torch's arguments, each tensor as a `Known`.

    It returns one of the facts that a `Known` holds, a `Refusal`, or None if it has nothing to say.
    """

    def enter(function: _Rule) -> _Rule:
        for name in names:
            RULES[name].append(function)
        return function

    return enter


@cache
def stands_between(name: str) -> Refusal:
    name = name.removeprefix("lossfuse_").strip("_")
    return Refusal(f"{name} stands between it and the loss. Move that to the hidden states, the weight or the labels")


def is_one(alpha: object) -> bool:
    """Whether the `alpha` of an addition or a subtraction has no effect."""
    return alpha is None or (isinstance(alpha, (int, float)) and alpha == 1)
