"""The module that `loss_only` returns."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import thunder
import torch

from thunder_lossfuse import _torch_internals
from thunder_lossfuse._executor import lossfuse_ex
from thunder_lossfuse._huggingface.compiler import compiled
from thunder_lossfuse._huggingface.returns import copied, loss_output, returning_only_the_loss
from thunder_lossfuse._report import COMPILED_ATTRIBUTE

_Model = TypeVar("_Model", bound=torch.nn.Module)
_MOST_GRAPHS = 256  # past its limit, which is 8 by default, Dynamo would run a new shape uncompiled


def loss_only(model: _Model, **options: Any) -> _Model:
    """Returns a twin of a `transformers` model. Called with `labels`, it runs compiled and returns only the loss.

    The twin shares the model's parameters and submodules. Without `labels` it runs the model as it is.

    Args:
        model: a `transformers` model whose `forward` takes `labels` and returns a loss.
        options: for `thunderfx`. The defaults are `lossfuse_ex` before Thunder's executors, and `dynamic=False`.

    Raises:
        TypeError: if `model` is no module, or is such a twin already.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"loss_only takes a torch.nn.Module, not a {type(model).__name__}")
    if COMPILED_ATTRIBUTE in vars(model):
        raise TypeError("This model is the result of loss_only already. Pass the original")
    options.setdefault("executors", [lossfuse_ex, *thunder.get_default_executors()])
    # Thunder compiles for each shape either way, and Dynamo's symbolic sizes send more of the graph to Inductor.
    options.setdefault("dynamic", False)
    twin = object.__new__(_twin_class(model, options))
    vars(twin).update({name: value for name, value in vars(model).items() if name not in ("forward", "training")})
    vars(twin)[COMPILED_ATTRIBUTE] = compiled(copied(_loss_of, globals()), **options)
    return twin


def _loss_of(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = forward(*args, **kwargs)
    return output[0] if isinstance(output, tuple) else getattr(output, "loss", None)


def _twin_class(model: _Model, options: dict[str, Any]) -> type[_Model]:
    """With the name and the signature of the model's own, from which `Trainer` learns what to pass and how to save."""
    kind, signature = type(model), inspect.signature(model.forward)
    patched = vars(model).get("forward")  # as by accelerate, to move tensors between devices
    unnamed = [each for each in model.modules() if _has_no_loss_type(each)]
    without_logits = returning_only_the_loss(kind.forward)

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind_partial(*args, **kwargs).arguments | kwargs
        if given.get("labels") is None:
            return patched(*args, **kwargs) if patched else kind.forward(self, *args, **kwargs)
        if "use_cache" in signature.parameters and not given.keys() & {"use_cache", "past_key_values"}:
            kwargs["use_cache"] = False  # it would not be returned, and building it can break the graph
        if type(count := kwargs.get("num_items_in_batch")) is int:  # each new number would be compiled in
            kwargs["num_items_in_batch"] = torch.full((), count, device=given["labels"].device)
        as_tuple = kwargs.pop("return_dict", None) is False
        call = (patched, args) if patched else (without_logits, (self, *args))
        with _torch_internals.dynamo_settings(_MOST_GRAPHS), _with_default_loss([self, *unnamed]):
            loss = getattr(self, COMPILED_ATTRIBUTE)(*call, kwargs)
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"{kind.__name__} returns no loss. loss_only needs a model with a head, as *ForCausalLM")
        return (loss,) if as_tuple else loss_output(loss)

    members = {
        "forward": forward,
        "training": property(lambda self: model.training, lambda self, value: setattr(model, "training", value)),
        "__deepcopy__": lambda self, memo: loss_only(copy.deepcopy(model, memo), **options),
        "__reduce_ex__": _refuse_to_pickle,
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (kind,), members | _torch_internals.fsdp_members(model))


def _has_no_loss_type(module: torch.nn.Module) -> bool:
    return vars(module).get("loss_type", "") is None


@contextmanager
def _with_default_loss(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Where transformers cannot tell the loss from a class's name, it warns of its default, which breaks the graph."""
    unnamed = [vars(each) for each in modules if _has_no_loss_type(each)]
    for attributes in unnamed:
        attributes["loss_type"] = "ForCausalLM"
    try:
        yield
    finally:
        for attributes in unnamed:
            attributes["loss_type"] = None


def _refuse_to_pickle(self: torch.nn.Module, protocol: int) -> NoReturn:
    raise TypeError("The result of loss_only cannot be pickled. Save its state_dict, or the original model")
