"""`defer_logits`: finds a model's head, and keeps the hooks on it."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from torch import nn

from thunder_lossfuse._core.report import Row, noted, table
from thunder_lossfuse._deferred import engines, linear
from thunder_lossfuse._deferred.hooks import Deferral, deferrals, hooked_modules
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._ops.checks import checked_budget, permits_fp8
from thunder_lossfuse._planner.costs import heads_table
from thunder_lossfuse._platform import torch_internals

_Model = TypeVar("_Model", bound=nn.Module)
_USUAL_NAMES = ("lm_head", "output_projection", "embedding_decoder")  # the last two are FSMT's and Perceiver's
_HOW = 'Give its last linear layer or that layer\'s name, as in defer_logits(model, head="output")'
_LIGER = (
    "fallback: Liger's own fused head takes the loss in training, and never calls the model's. "
    'Set liger_kernel_config={"fused_linear_cross_entropy": False}'
)


def defer_logits(
    model: _Model,
    *,
    head: nn.Module | str | None = None,
    memory_budget: int | None = None,
    grad_precision: Literal["fp8"] | None = None,
) -> _Model:
    """Makes the model's head return a tensor that stands for its logits, and returns the model.

    A loss that reads that tensor runs on the fused head. Anything else computes the logits, as in eager.

    Args:
        model: it is changed in place. Its class and its state dict stay as they are.
        head: a module of `model`, or its name. By default, the output embeddings or the module named `lm_head`.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
        grad_precision: "fp8" lets the gradients' GEMMs take the softmax's tail in 8 bits, where that is quicker.

    Raises:
        TypeError: if `model` is no module, or `head` is neither a module nor a name.
        ValueError: if the head is not found, the budget is no positive integer, or for any other `grad_precision`.
    """
    _check_model("defer_logits", model)
    options = checked_budget(memory_budget), permits_fp8(grad_precision)
    layers = [module for module, _ in deferrals(model)]
    if head is not None or not layers:
        layers = hooked_modules(_found(model) if head is None else _named(model, head))
    restore_logits(model)
    for layer in layers:
        Deferral(layer, *options)
    _mark_for_dynamo(model, OrderedDict)
    return model


def restore_logits(model: _Model) -> _Model:
    """Undoes `defer_logits`, if it was applied, and returns the model."""
    _check_model("restore_logits", model)
    _mark_for_dynamo(model, dict)
    for module, deferral in deferrals(model):
        deferral.remove_from(module)
    return model


def _mark_for_dynamo(model: nn.Module, container: type[dict[str, Any]]) -> None:
    """Dynamo guards no hooks, so it would give a deferred model and a plain one of its class the same compiled code.

    It does guard the type of each dictionary on its way to the head, even where the graph breaks at the head's call.
    """
    hooked = {module for module, _ in deferrals(model)}
    names = [name.split(".") for name, module in model.named_modules(remove_duplicate=False) if module in hooked]
    for name in {".".join(parts[:depth]) for parts in names for depth in range(len(parts) + 1)}:
        torch_internals.set_container_type(model.get_submodule(name), container)


def explain_deferred(model: object) -> str | None:
    """Returns None unless it is a model with a deferred head that has been called."""
    logs = linear.logs.values() if model is linear.deferred_linear else [own.log for _, own in deferrals(model)]
    return explain_logs(list(logs), model)


def explain_logs(logs: Sequence[StepLog], model: object) -> str | None:
    steps = [noted(log.rows, log.precision) for log in logs if log.is_called]
    is_untrained = logs and isinstance(model, nn.Module) and not any(log.has_trained for log in logs)
    if is_untrained and any(map(engines.has_ligers_head, model.modules())):  # type: ignore[attr-defined]
        steps.append(Counter([Row("cross_entropy", "-", "-", "Liger", _LIGER)]))
    heads = heads_table(walks for log in logs for walks in log.heads)
    return table(sum(steps, Counter[Row]()), "Nothing has read the logits of the last step.", heads) if steps else None


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def _found(model: nn.Module) -> nn.Module:
    """Looks inside wrappers too, such as PEFT's, DDP's and torch.compile's."""
    for head in _candidates(model):
        if isinstance(head, nn.Module) and not isinstance(head, nn.Embedding):
            return head
    raise ValueError(f"defer_logits finds no head in this {type(model).__name__}. {_HOW}")


def _candidates(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        yield module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
        yield from map(dict(module.named_children()).get, _USUAL_NAMES)


def _named(model: nn.Module, head: object) -> nn.Module:
    if not isinstance(head, (str, nn.Module)):
        raise TypeError(f"head must be a module, its name or None, not a {type(head).__name__}")
    for name, module in model.named_modules(remove_duplicate=False):
        if module is head or name == head:
            return module
    given = f"module {head!r}" if isinstance(head, str) else f"such {type(head).__name__}"
    raise ValueError(f"This {type(model).__name__} has no {given}. {_HOW}")
