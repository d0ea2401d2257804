"""The table: from an operation and what is known of its arguments, to what is known of its result."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from thunder_lossfuse._core.tensors import Tensor, is_detached
from thunder_lossfuse._recognition.records import Known, Linear, Mixture, Reader, Refusal, RowNumbers, Step, Terms

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_FIELDS = {
    Step: "step",
    Linear: "linear",
    Terms: "terms",
    Mixture: "mixture",
    Reader: "reader",
    RowNumbers: "row_numbers",
}
# By the name of a torch function or method. The losses of `signatures` have the prefix "lossfuse_".
RULES: dict[str, list[Callable[..., Any]]] = defaultdict(list)


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Enters a function for these operations. It takes the result and torch's arguments, each tensor as a `Known`.

    It returns one of the facts that a `Known` holds, a `Refusal`, or None if it has nothing to say.
    """

    def enter(function: _Rule) -> _Rule:
        for name in names:
            RULES[name].append(function)
        return function

    return enter


def recognize(
    name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any], place: int = 0
) -> Known | Refusal:
    """Applies each rule of the operation. One that has no parameter for some argument says nothing.

    An operation with several results is entered once for each, with its `place`.
    """
    refusal = stands_between(name)
    bare, facts = Known(result, name == "detach" or is_detached(result), refusal.reason, place), {}
    for function in RULES.get(name, ()):
        if not _takes(function, len(args), tuple(kwargs)):
            continue
        if isinstance(fact := function(bare, *args, **kwargs), Refusal):
            refusal = fact
        elif fact is not None:
            facts[_FIELDS[type(fact)]] = fact
    return Known(result, bare.is_detached, bare.obstacle, place, **facts) if facts else refusal


@cache
def _takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(1 + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@cache
def stands_between(name: str) -> Refusal:
    name = name.removeprefix("lossfuse_").strip("_")
    return Refusal(f"{name} stands between it and the loss. Move that to the hidden states, the weight or the labels")


def is_one(alpha: Any) -> bool:
    """Whether the `alpha` of an addition or a subtraction has no effect."""
    return alpha is None or (isinstance(alpha, (int, float)) and alpha == 1)
