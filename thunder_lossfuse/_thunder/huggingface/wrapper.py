"""The module that `loss_only` returns. A call of it is compiled and without logits, or else the model's own."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NoReturn, TypeVar

import thunder
import torch

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder import patches
from thunder_lossfuse._thunder.executor import lossfuse_ex
from thunder_lossfuse._thunder.huggingface.compiler import compiled
from thunder_lossfuse._thunder.huggingface.returns import copied, loss_output, returning_only_the_loss
from thunder_lossfuse._thunder.report import COMPILED_ATTRIBUTE

IN_TRL = "TRL's trainers compute the head and the loss themselves. Give them the original model, or use Trainer"
_NO_LABELS_PARAMETER = (
    "its forward has no `labels`, as those of transformers do. Compile a function that returns only the loss: "
    "thunder.jit(lambda x, y: loss_of(model, x, y), executors=[lossfuse_ex, *thunder.get_default_executors()])"
)
_NO_LABELS_GIVEN = (
    "it trains without `labels`, as under Trainer's label_smoothing_factor or compute_loss_func. "
    "Pass the labels, and set any other loss as the model's `loss_function`"
)
_MOST_GRAPHS = 256  # past its limit, which is 8 by default, Dynamo would run a new shape uncompiled
_CACHES = {"use_cache", "past_key_values", "cache"}
_NOT_SHARED = ("forward", "training")
_ACCELERATES_OWN = ("_original_forward", "_is_accelerate_prepared")  # true only of the module that has them
_ABSENT = object()
_Model = TypeVar("_Model", bound=torch.nn.Module)


class LossCall:
    def __init__(self, model: torch.nn.Module, options: dict[str, Any]) -> None:
        self.compiled = compiled(copied(_loss_of, globals()), **options)
        self._model, self._signature = model, inspect.signature(model.forward)
        self._without_logits = returning_only_the_loss(type(model).forward)
        self._submodels = [module for module in model.modules() if _has_no_loss_type(module)]
        self._shared: dict[str, Any] = {}
        self._has_warned = False
        self._adapted = adapted = _adapted_model(model)
        self._has_cache = "use_cache" in inspect.signature((adapted or model).forward).parameters
        self._adapted_forward = adapted and MethodType(returning_only_the_loss(type(adapted).forward), adapted)

    def share_attributes_with(self, wrapper: torch.nn.Module) -> None:
        """Copies over the attributes that were set on the model, or deleted, since the last time."""
        left_out = (*_NOT_SHARED, *_ACCELERATES_OWN)
        present = {name: value for name, value in vars(self._model).items() if name not in left_out}
        vars(wrapper).update({name: new for name, new in present.items() if self._shared.get(name, _ABSENT) is not new})
        for name in self._shared.keys() - present.keys():
            vars(wrapper).pop(name, None)
        self._shared = present

    def warn_uncompiled(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned, name = True, type(self._model).__name__
            warnings.warn(f"thunder_lossfuse: loss_only runs {name} uncompiled: {cause}", stacklevel=1)

    def __call__(self, wrapper: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        self.share_attributes_with(wrapper)
        patched = vars(self._model).get("forward")  # as by accelerate, to move tensors between devices
        given = self._signature.bind_partial(*args).arguments | kwargs
        if self._needs_all_outputs(given):
            return patched(*args, **kwargs) if patched else type(self._model).forward(wrapper, *args, **kwargs)
        if self._has_cache and given.keys().isdisjoint(_CACHES):
            kwargs["use_cache"] = False  # it would not be returned, and building it can break the graph
        if type(count := kwargs.get("num_items_in_batch")) is int:  # each new number would be compiled in
            kwargs["num_items_in_batch"] = torch.full((), count, device=given["labels"].device)
        as_tuple = kwargs.pop("return_dict", None) is False
        call = (patched, args) if patched else (self._without_logits, (wrapper, *args))
        with torch_internals.dynamo_settings(_MOST_GRAPHS), _attributes_set(self._for_the_call(wrapper)):
            loss = self.compiled(*call, kwargs)
        if not isinstance(loss, torch.Tensor):
            name = type(self._model).__name__
            raise TypeError(f"{name} returns no loss. loss_only needs a model with a head, as *ForCausalLM")
        return (loss,) if as_tuple else loss_output(loss)

    def _needs_all_outputs(self, given: dict[str, Any]) -> bool:
        if given.get("fused_lm_head"):  # TRL's own head, under an adapter
            self.warn_uncompiled(IN_TRL)
            return True
        if given.get("labels") is not None:
            return not torch.is_grad_enabled() and patches.trainer_wants_predictions()
        parameters = self._signature.parameters
        if "labels" not in parameters and all(
            parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()
        ):
            self.warn_uncompiled(_NO_LABELS_PARAMETER)
        elif self._model.training and torch.is_grad_enabled():
            self.warn_uncompiled(_NO_LABELS_GIVEN)
        return True

    def _for_the_call(self, wrapper: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, Any]]:
        # Where transformers cannot tell the loss from a class's name, it warns of its default, which breaks the graph.
        for module in filter(_has_no_loss_type, (wrapper, *self._submodels)):
            yield module, "loss_type", "ForCausalLM"
        # After a graph break, the forward of the model under an adapter is compiled by itself.
        if self._adapted is not None and "forward" not in vars(self._adapted):
            yield self._adapted, "forward", self._adapted_forward


def _loss_of(forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    output = forward(*args, **kwargs)
    if not isinstance(output, tuple):
        return getattr(output, "loss", None)
    dimensions = [result.ndim for result in output if isinstance(result, torch.Tensor)]
    return None if 0 in dimensions[1:] and dimensions[0] else output[0]  # in `(logits, loss)` it is not the first


def _has_no_loss_type(module: torch.nn.Module) -> bool:
    return vars(module).get("loss_type", "") is None


def _adapted_model(model: Any) -> torch.nn.Module | None:
    """Returns the model inside a PEFT model, if PEFT returns its output unread."""
    adapter = getattr(model, "active_peft_config", None)
    return None if adapter is None or adapter.is_prompt_learning else model.get_base_model()


@contextmanager
def _attributes_set(changes: Iterator[tuple[torch.nn.Module, str, Any]]) -> Iterator[None]:
    before = []
    for module, name, value in changes:
        before.append((vars(module), name, vars(module).get(name, _ABSENT)))
        vars(module)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in before:
            attributes[name] = value
            if value is _ABSENT:
                del attributes[name]


def loss_only(model: _Model, **options: object) -> _Model:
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
