"""Fused cross-entropy, softmax and KL divergence for the Lightning Thunder compiler."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

import _thunder_lossfuse_shim
from thunder_lossfuse import functional
from thunder_lossfuse._deferred.models import defer_logits, restore_logits
from thunder_lossfuse._explain import explain
from thunder_lossfuse._trl.seams import patch_trl

__all__ = [
    "LossFuseExecutor",
    "LossFusePlugin",
    "defer_logits",
    "explain",
    "functional",
    "loss_only",
    "lossfuse_ex",
    "patch_trl",
    "restore_logits",
]

if TYPE_CHECKING:
    from thunder_lossfuse._thunder.executor import LossFuseExecutor, LossFusePlugin, lossfuse_ex
    from thunder_lossfuse._thunder.huggingface.wrapper import loss_only


def __getattr__(name: str) -> object:
    """Thunder takes seconds to import and prints warnings, so it waits until one of its names is needed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = importlib.import_module(
            f"{__name__}._thunder.{'huggingface.wrapper' if name == 'loss_only' else 'executor'}"
        )
    except ImportError as error:
        raise ImportError(f"thunder_lossfuse.{name} needs Thunder. {error}") from error.__cause__
    return globals().setdefault(name, getattr(home, name))


def _join_thunder() -> None:
    """Registers the name "lossfuse", and has Thunder trace `functional`."""
    with suppress(ImportError):  # it is raised again when the program asks for the executor
        importlib.import_module(f"{__name__}._thunder.executor")


_thunder_lossfuse_shim.when_thunder_is_imported(_join_thunder)
