"""The module that `loss_only` returns."""

import copy
import functools
import inspect
from typing import Any, NoReturn, TypeVar

import thunder
import torch

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder.executor import lossfuse_ex
from thunder_lossfuse._thunder.huggingface.call import IN_TRL, LossCall
from thunder_lossfuse._thunder.report import COMPILED_ATTRIBUTE

_Model = TypeVar("_Model", bound=torch.nn.Module)


def loss_only(model: _Model, **options: Any) -> _Model:
    """Wraps a `transformers` model. Called with `labels`, the wrapper runs compiled and returns only the loss.

    It shares the model's parameters and submodules. Without `labels`, and where `Trainer` wants predictions, it
    runs the model as it is.

    Args:
        model: a `transformers` model whose `forward` takes `labels` and returns a loss.
        options: for `thunderfx`. The defaults are `lossfuse_ex` before Thunder's executors, and `dynamic=False`.

    Raises:
        TypeError: if `model` is no module, or is such a wrapper already.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"loss_only takes a torch.nn.Module, not a {type(model).__name__}")
    if COMPILED_ATTRIBUTE in vars(model):
        raise TypeError("This model is the result of loss_only already. Pass the original")
    options.setdefault("executors", [lossfuse_ex, *thunder.get_default_executors()])
    # Thunder compiles for each shape either way, and Dynamo's symbolic sizes send more of the graph to Inductor.
    options.setdefault("dynamic", False)
    call = LossCall(model, options)
    wrapper = object.__new__(_wrapper_class(model, call, options))
    call.share_attributes_with(wrapper)
    vars(wrapper)[COMPILED_ATTRIBUTE] = call.compiled
    return wrapper


def _wrapper_class(model: _Model, call: LossCall, options: dict[str, Any]) -> type[_Model]:
    """It has the name and signature of the model's class, from which `Trainer` learns what to pass and how to save."""
    kind = type(model)

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self, args, kwargs)

    # accelerate's `unwrap_model` follows `__wrapped__` to its end, and makes that the forward.
    vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))

    def add_model_tags(self: Any, tags: list[str] | str) -> None:
        """Each of TRL's trainers tags its model."""
        if tags == "trl" or (isinstance(tags, list) and "trl" in tags):
            call.warn_uncompiled(IN_TRL)
        model.add_model_tags(tags)  # type: ignore[operator]
        call.share_attributes_with(self)

    members = {
        "forward": forward,
        "training": property(lambda self: model.training, lambda self, value: setattr(model, "training", value)),
        "__deepcopy__": lambda self, memo: loss_only(copy.deepcopy(model, memo), **options),
        "__reduce_ex__": _refuse_to_pickle,
        "__module__": kind.__module__,
    }
    members |= {"add_model_tags": add_model_tags} if hasattr(model, "add_model_tags") else {}
    return type(kind.__name__, (kind,), members | torch_internals.fsdp_members(model))


def _refuse_to_pickle(self: torch.nn.Module, protocol: int) -> NoReturn:
    raise TypeError("The result of loss_only cannot be pickled. Save its state_dict, or the original model")
