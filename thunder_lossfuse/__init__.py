"""Fused cross-entropy, softmax and KL divergence for the Lightning Thunder compiler."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

import _thunder_lossfuse_shim

if TYPE_CHECKING:
    from thunder_lossfuse import functional
    from thunder_lossfuse._compare.comparison import compare
    from thunder_lossfuse._deferred.models import defer_logits, restore_logits
    from thunder_lossfuse._explain import explain
    from thunder_lossfuse._thunder.executor import LossFuseExecutor, LossFusePlugin, lossfuse_ex
    from thunder_lossfuse._thunder.huggingface.wrapper import loss_only
    from thunder_lossfuse._trl.seams import patch_trl

__all__ = [
    "LossFuseExecutor",
    "LossFusePlugin",
    "compare",
    "defer_logits",
    "explain",
    "functional",
    "loss_only",
    "lossfuse_ex",
    "patch_trl",
    "restore_logits",
]
_HOMES = {
    **dict.fromkeys(("LossFuseExecutor", "LossFusePlugin", "lossfuse_ex"), "_thunder.executor"),
    **dict.fromkeys(("defer_logits", "restore_logits"), "_deferred.models"),
    "compare": "_compare.comparison",
    "explain": "_explain",
    "functional": "functional",
    "loss_only": "_thunder.huggingface.wrapper",
    "patch_trl": "_trl.seams",
}


def __getattr__(name: str) -> object:
    """Loads a name at its first use. Thunder and Dynamo take seconds to import, and Thunder prints warnings."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return globals().setdefault(name, getattr(home, name, home))


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def _join_thunder() -> None:
    """Registers the name "lossfuse", and has Thunder trace `functional`."""
    with suppress(ImportError):  # it is raised again when the program asks for the executor
        importlib.import_module(f"{__name__}._thunder.executor")


_thunder_lossfuse_shim.when_thunder_is_imported(_join_thunder)
