"""The rules for the rank of a label: the count of a row's logits that exceed the label's own."""

from dataclasses import dataclass, replace
from functools import partial

from thunder_lossfuse._core.query import MOST_CLASSES_FOR_ARGMAX, Scaling
from thunder_lossfuse._core.tensors import Tensor, reshape, same_sizes, sizes
from thunder_lossfuse._recognition.logits import Logits, logits_of
from thunder_lossfuse._recognition.readers import GATHER, RANK
from thunder_lossfuse._recognition.records import Kind, Known, rule
from thunder_lossfuse._recognition.steps import CASTS
from thunder_lossfuse._recognition.values import BoundReader, Reader, RowValue


@dataclass(frozen=True, eq=False)
class Comparison:
    """The tensor says which of the `logits` are above the one that `gather` reads, or else which are not."""

    logits: Logits
    gather: Reader
    is_negated: bool
    skipped: tuple[Known, ...] = ()


def _with_own_logit(is_below: bool, is_negated: bool, input: object, other: object) -> Comparison | None:
    if not isinstance(input, Known) or not isinstance(other, Known) or other.dtype is not input.dtype:
        return None
    gather = other.fact(Reader) or (own.fact(Reader) if (own := other.before(Kind.RESHAPE)) else None)
    if not gather or gather.name != GATHER or gather.own_skipped or not same_sizes(other.shape, (*input.shape[:-1], 1)):
        return None
    value = gather.values[-1]
    logits = logits_of(input) if value.name == "logit" and not value.width else None
    if logits is None or not logits.has_values_of(value.p) or sizes(input.shape)[-1] > MOST_CLASSES_FOR_ARGMAX:
        return None
    negative = Scaling(-logits.scaling.scale, logits.scaling.cap)
    return Comparison(replace(logits, scaling=negative) if is_below else logits, gather, is_negated)


def _compared(is_below: bool, is_negated: bool, result: Known, input: object, other: object) -> Comparison | None:
    return _with_own_logit(is_below, is_negated, input, other) or _with_own_logit(
        not is_below, is_negated, other, input
    )


# Whether each counts the logits below the label's, and whether it gives the others.
_COMPARISONS = {"gt": (False, False), "lt": (True, False), "ge": (True, True), "le": (False, True)}
for _name, _settings in _COMPARISONS.items():
    rule(_name, f"__{_name}__")(partial(_compared, *_settings))


@rule(*CASTS, "int", "long")
def _cast(result: Known, input: Known, *_: object, **__: object) -> Comparison | None:
    found = input.fact(Comparison) if result.tensor.device == input.tensor.device else None
    return found and replace(found, skipped=(*found.skipped, input))


@rule("sum", "count_nonzero")
def _counted(
    result: Known, input: Known, dim: object = None, keepdim: bool = False, *, dtype: object = None
) -> Reader | None:
    dim = -1 if dim is None and input.ndim == 1 else dim
    if not (found := input.fact(Comparison)) or type(dim) is not int or dim not in (-1, input.ndim - 1):
        return None

    def finish(count: Tensor) -> Tensor:
        return input.shape[-1] - count if found.is_negated else count

    def bind() -> BoundReader:
        return BoundReader(finish, reshape(found.gather.bind().label, (*input.shape[:-1], 1)))

    values = (RowValue("rank", found.logits, width=1),)
    return Reader(RANK, result, values, bind, found.gather.own_constants, (*found.skipped, input))
