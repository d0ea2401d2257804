"""Fused cross-entropy, softmax and KL divergence for the Lightning Thunder compiler."""

from thunder_lossfuse._executor import lossfuse_ex
from thunder_lossfuse._plugin import LossFusePlugin
from thunder_lossfuse._report import explain

__all__ = ["LossFusePlugin", "explain", "lossfuse_ex"]
