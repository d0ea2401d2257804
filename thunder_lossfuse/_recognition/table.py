"""The table: from an operation and what is known of its arguments, to what is known of its result."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from thunder_lossfuse._core.tensors import Tensor, is_detached

# Each of these adds its rules.
from thunder_lossfuse._recognition import edits, joins, layers, ranks, readers, steps, terms  # noqa: F401
from thunder_lossfuse._recognition.records import RULES, Known, Linear, Refusal, Step, stands_between


def recognize(
    name: str, result: Tensor, args: Sequence[object], kwargs: dict[str, Any], place: int = 0
) -> Known | Refusal:
    """Applies each rule of the operation. One that has no parameter for some argument says nothing.

    An operation with several results is entered once for each, with its `place`.
    """
    refusal = stands_between(name)
    bare, facts = Known(result, name == "detach" or is_detached(result), refusal.reason, place), dict[type, Any]()
    for function in RULES.get(name, ()):
        if not _takes(function, len(args), tuple(kwargs)):
            continue
        if isinstance(fact := function(bare, *args, **kwargs), Refusal):
            refusal = fact
        elif fact is not None:
            facts[type(fact)] = fact
    if not facts:
        return refusal
    step, linear = facts.pop(Step, None), facts.pop(Linear, None)
    obstacle = bare.obstacle if facts or linear else refusal.reason
    return Known(result, bare.is_detached, obstacle, place, step, linear, tuple(facts.values()))


@cache
def _takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(1 + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
