"""Fused cross-entropy, softmax and KL divergence for the Lightning Thunder compiler."""

from typing import TYPE_CHECKING, Any

from thunder_lossfuse import functional
from thunder_lossfuse._deferred.models import defer_logits, restore_logits
from thunder_lossfuse._explain import explain
from thunder_lossfuse._thunder.loading import load_thunder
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

_no_thunder = load_thunder()

if TYPE_CHECKING or _no_thunder is None:
    from thunder_lossfuse._thunder.executor import LossFuseExecutor, LossFusePlugin, lossfuse_ex
    from thunder_lossfuse._thunder.huggingface.wrapper import loss_only
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            raise ImportError(f"thunder_lossfuse.{name} needs Thunder. {_no_thunder}") from _no_thunder.__cause__
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
