"""The hooks on a head. They take the module as an argument, so that a copy of a model has a head of its own."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from thunder_lossfuse._deferred.interception import GRAPH_BREAK, HiddenStates, Settings
from thunder_lossfuse._deferred.journal import Journal
from thunder_lossfuse._platform import torch_internals

_ATTRIBUTE = "_lossfuse_deferral"
_NO_PRODUCT = "the head does not give its first argument to a linear layer. Name a module that does, with head="


class Deferral:
    """A module's settings and hooks. A pickled model names this class and the two hooks, so they must not move."""

    def __init__(self, module: nn.Module, memory_budget: int | None) -> None:
        self.__setstate__(
            (memory_budget, [module.register_forward_pre_hook(before), module.register_forward_hook(after)])
        )
        setattr(module, _ATTRIBUTE, self)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.memory_budget, self._handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self.memory_budget, self._handles), self.journal = state, Journal()
        _follow_replacements()

    def remove_from(self, module: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        delattr(module, _ATTRIBUTE)


def deferrals(model: object) -> list[tuple[nn.Module, Deferral]]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [(each, vars(each)[_ATTRIBUTE]) for each in modules if _ATTRIBUTE in vars(each)]


def linear_layers(head: nn.Module) -> list[nn.Module]:
    """A wrapper, such as PEFT's, may hold several layers that make logits. They are as wide as its last."""
    layers = [head] if isinstance(head, nn.Linear) else [each for each in head.modules() if isinstance(each, nn.Linear)]
    return [each for each in layers if each.out_features == layers[-1].out_features]


def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if _is_exporting() else _marked(module, args)


def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return None if _is_exporting() else _unmarked(module, output)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Dynamo runs this. If it traced it, torch 2.11 would say yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.disable(reason=GRAPH_BREAK)
def _marked(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    deferral: Deferral = vars(module)[_ATTRIBUTE]
    deferral.journal.is_unexplained = True
    if not args or type(args[0]) not in (Tensor, nn.Parameter) or torch.jit.is_tracing():
        return None
    is_sharded = torch_internals.is_managed_by_fsdp(module)
    settings = Settings(deferral.journal, deferral.memory_budget, is_sharded, torch.is_grad_enabled())
    return HiddenStates.of(args[0], settings), *args[1:]


@torch.compiler.disable(reason=GRAPH_BREAK)
def _unmarked(module: nn.Module, output: Any) -> Tensor | None:
    journal = vars(module)[_ATTRIBUTE].journal
    if journal.is_unexplained:
        journal.begin_call()
        journal.note_whole(_NO_PRODUCT, bool(getattr(output, "requires_grad", False)))
    return output.plain if type(output) is HiddenStates else None


@cache
def _follow_replacements() -> None:
    register_module_module_registration_hook(_hand_over)


def _hand_over(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Follows a head that is replaced, as by `resize_token_embeddings`, or wrapped with an adapter."""
    old = torch_internals.child(parent, name)
    if old is not None and _ATTRIBUTE in vars(old) and new is not None and _ATTRIBUTE not in vars(new):
        for layer in (each for each in linear_layers(new) if _ATTRIBUTE not in vars(each)):
            Deferral(layer, vars(old)[_ATTRIBUTE].memory_budget)
