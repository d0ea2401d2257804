"""Copies of a model's `forward` that return the loss alone.

Dropping the logits outside `forward` is enough only while Dynamo inlines it. After any graph break, as for layer drop,
`forward` is compiled by itself, and all that it returns must be computed.
"""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

from thunder_lossfuse._thunder import patches


def loss_output(loss: Any = None, **_: object) -> Any:
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(loss=loss)


def returning_only_the_loss(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Copies `forward` and its decorators. There, `return SomeOutput(loss=..., logits=...)` calls `loss_output`."""
    if not isinstance(forward, FunctionType):
        return forward
    inner = getattr(forward, "__wrapped__", None)
    if inner is None:
        return copied(forward, forward.__globals__ | dict.fromkeys(_returned_classes(forward), loss_output))
    return copied(forward, forward.__globals__, patches.closure_with(forward, inner, returning_only_the_loss(inner)))


def copied(function: Any, names: dict[str, Any], closure: tuple[CellType, ...] | None = None) -> FunctionType:
    """The copy has a code object of its own, by which Dynamo keeps its graphs."""
    copy = FunctionType(
        function.__code__.replace(), names, None, function.__defaults__, closure or function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy


def _returned_classes(forward: FunctionType) -> list[str]:
    """The global classes that `forward` uses only to return a loss in, so that it never reads what is dropped."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, SyntaxError, ValueError):
        return []
    nodes = [node for statement in getattr(definition, "body", ()) for node in ast.walk(statement)]
    if any(isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) for node in nodes):
        return []  # a return may be that function's
    calls = [node.value for node in nodes if isinstance(node, ast.Return) and isinstance(node.value, ast.Call)]
    with_loss = [call for call in calls if not call.args and any(keyword.arg == "loss" for keyword in call.keywords)]
    returns = Counter(call.func.id for call in with_loss if isinstance(call.func, ast.Name))
    uses = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    return [name for name in returns if returns[name] == uses[name] and _is_output(forward.__globals__.get(name))]


def _is_output(kind: object) -> bool:
    from transformers.utils import ModelOutput

    return isinstance(kind, type) and issubclass(kind, ModelOutput)
