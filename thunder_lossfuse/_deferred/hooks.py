"""The hooks on a head. They take the module as an argument, so that a copy of a model has a head of its own."""

import sys
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from thunder_lossfuse._deferred import engines
from thunder_lossfuse._deferred.interception import Interception
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.products import GRAPH_BREAK
from thunder_lossfuse._deferred.step_log import StepLog
from thunder_lossfuse._platform import torch_internals

_ATTRIBUTE = "_lossfuse_deferral"
_NO_PRODUCT = "the head does not give its first argument to a linear layer. Name a module that does, with head="


class Deferral:
    """A module's settings and hooks. A pickled model names this class and the two hooks, so they must not move."""

    def __init__(self, module: nn.Module, memory_budget: int | None, permits_fp8: bool) -> None:
        handles = [module.register_forward_pre_hook(before), module.register_forward_hook(after, prepend=True)]
        self.__setstate__((memory_budget, handles, permits_fp8))
        setattr(module, _ATTRIBUTE, self)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.memory_budget, self._handles, self.permits_fp8

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Version 1 of the format has only the first two."""
        (self.memory_budget, self._handles), self.permits_fp8 = state[:2], any(state[2:])
        self.log = StepLog(self.permits_fp8)
        self.is_on = True  # `compare` switches it off for eager's turns
        torch_internals.call_also_after_errors(self._handles[1])
        _prepare_torch()

    def remove_from(self, module: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        delattr(module, _ATTRIBUTE)


def deferrals(model: object) -> list[tuple[nn.Module, Deferral]]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [(module, vars(module)[_ATTRIBUTE]) for module in modules if _ATTRIBUTE in vars(module)]


def hooked_modules(head: nn.Module) -> list[nn.Module]:
    """A wrapper, such as PEFT's, may call several layers that make logits, or multiply by their weight itself."""
    return list(dict.fromkeys([head, *_widest_layers(head)]))


def _widest_layers(head: nn.Module) -> list[nn.Linear]:
    """Those that make logits are as wide as the last."""
    modules = [head] if isinstance(head, nn.Linear) else head.modules()
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == layers[-1].out_features]


def before(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not (torch.compiler.is_compiling() and _is_exporting()):
        _enter(module, args)


def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not (torch.compiler.is_compiling() and _is_exporting()):
        _leave(module, output)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Dynamo runs this. If it traced it, torch 2.11 would say yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.disable(reason=GRAPH_BREAK)
def _enter(module: nn.Module, args: tuple[Any, ...]) -> None:
    """Quantisation copies the hooks to a module that has no settings."""
    deferral: Deferral | None = vars(module).get(_ATTRIBUTE)
    if deferral is None or not deferral.is_on or not args or not torch_internals.is_real(args[0]):
        return
    if engines.unpatched.keys() & sys.modules.keys():
        engines.show_linears_to(Interception)
    for outer in torch_internals.function_modes():
        if isinstance(outer, Interception):
            outer.is_delegated = True
            if outer.module is module:  # a KeyboardInterrupt has skipped the other hook
                torch_internals.remove_function_mode(outer)
    inner = [] if isinstance(module, nn.Linear) else _widest_layers(module)
    classes = inner[-1].out_features if inner else None
    Interception(module, args[0], classes, deferral.log, deferral.memory_budget).__enter__()


@torch.compiler.disable(reason=GRAPH_BREAK)
def _leave(module: nn.Module, output: Any) -> None:
    """The `output` is None if the head has raised."""
    own = None
    for mode in torch_internals.function_modes():
        if isinstance(mode, Interception) and mode.module is module:
            torch_internals.remove_function_mode(own := mode)
    deferral: Deferral | None = vars(module).get(_ATTRIBUTE)
    has_run = output is not None if own else torch_internals.is_real(output)
    has_product = isinstance(output, Lazy) or (own and (own.has_product or own.is_delegated))
    if deferral and deferral.is_on and has_run and not has_product:
        deferral.log.begin_call(trains := bool(getattr(output, "requires_grad", False)))
        deferral.log.note_whole(_NO_PRODUCT, warns=trains)


@cache
def _prepare_torch() -> None:
    register_module_module_registration_hook(_hand_over)


def _hand_over(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Follows a head that is replaced, as by `resize_token_embeddings`, or wrapped with an adapter."""
    if torch.compiler.is_compiling():  # it runs for every module of the process, and Dynamo fails on a half-built one
        return
    old = torch_internals.child(parent, name)
    if old is not None and _ATTRIBUTE in vars(old) and new is not None and _widest_layers(new):
        for layer in (module for module in hooked_modules(new) if _ATTRIBUTE not in vars(module)):
            Deferral(layer, vars(old)[_ATTRIBUTE].memory_budget, vars(old)[_ATTRIBUTE].permits_fp8)
