"""Fused cross-entropy, softmax and KL divergence for the Lightning Thunder compiler."""

from thunder_lossfuse import _versions  # noqa: F401  # before anything imports Thunder

# isort: split
from thunder_lossfuse import functional
from thunder_lossfuse._executor import LossFuseExecutor, lossfuse_ex
from thunder_lossfuse._huggingface.twin import loss_only
from thunder_lossfuse._plugin import LossFusePlugin
from thunder_lossfuse._report import explain

__all__ = ["LossFuseExecutor", "LossFusePlugin", "explain", "functional", "loss_only", "lossfuse_ex"]
