"""Copies of a model's `forward` that return the loss alone.

Dropping the logits outside `forward` is enough only while Dynamo inlines it. After any graph break, as for layer drop,
`forward` is compiled by itself, and all that it returns must be computed. So must each local that it reads after a
later break, as in the balancing loss of a mixture of experts.
"""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import update_wrapper
from types import CellType, CodeType, FunctionType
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
        return _without_outputs(forward)
    return copied(forward, forward.__globals__, patches.closure_with(forward, inner, returning_only_the_loss(inner)))


def copied(function: Any, names: dict[str, Any], closure: tuple[CellType, ...] | None = None) -> FunctionType:
    """The copy has a code object of its own, by which Dynamo keeps its graphs."""
    copy = FunctionType(
        function.__code__.replace(), names, None, function.__defaults__, closure or function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy


def _without_outputs(forward: FunctionType) -> FunctionType:
    """Compiles its file again, which runs nothing, without the locals that it only passes to its output."""
    code = forward.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(forward)[0]))
    except (OSError, SyntaxError, ValueError):
        return copied(forward, forward.__globals__)
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    starts = {min([node.lineno, *(own.lineno for own in node.decorator_list)]): node for node in definitions}
    outputs = _returned_outputs(starts.get(code.co_firstlineno), forward)
    copy = copied(forward, forward.__globals__ | {call.func.id: loss_output for call in outputs})
    if _compiled(tree, like=code) == code:  # or the file has changed since it was imported
        for call in outputs:
            call.keywords = [own for own in call.keywords if own.arg == "loss" or not isinstance(own.value, ast.Name)]
        if (changed := _compiled(tree, like=code)) and changed.co_freevars == code.co_freevars:
            copy.__code__ = changed
    return copy


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    def within(code: CodeType) -> Iterator[CodeType]:
        yield code
        for inner in code.co_consts:
            yield from within(inner) if isinstance(inner, CodeType) else ()

    found = within(compile(tree, like.co_filename, "exec", dont_inherit=True))
    return next(
        (own for own in found if (own.co_name, own.co_firstlineno) == (like.co_name, like.co_firstlineno)), None
    )


def _returned_outputs(definition: ast.FunctionDef | None, forward: FunctionType) -> list[Any]:
    """The calls of global classes that `forward` uses only to return a loss in. It never reads what those drop."""
    nodes = [node for statement in getattr(definition, "body", ()) for node in ast.walk(statement)]
    if any(isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) for node in nodes):
        return []  # a return may be that function's
    calls = [node.value for node in nodes if isinstance(node, ast.Return) and isinstance(node.value, ast.Call)]
    with_loss = [call for call in calls if not call.args and any(keyword.arg == "loss" for keyword in call.keywords)]
    returns = Counter(call.func.id for call in with_loss if isinstance(call.func, ast.Name))
    uses = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    names = [name for name in returns if returns[name] == uses[name] and _is_output(forward.__globals__.get(name))]
    return [call for call in with_loss if getattr(call.func, "id", None) in names]


def _is_output(kind: object) -> bool:
    from transformers.utils import ModelOutput

    return isinstance(kind, type) and issubclass(kind, ModelOutput)
