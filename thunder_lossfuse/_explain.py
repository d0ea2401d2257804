"""`explain`, for all front ends."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from thunder_lossfuse._deferred.hooks import deferrals
from thunder_lossfuse._deferred.linear import deferred_linear
from thunder_lossfuse._deferred.models import explain_deferred
from thunder_lossfuse._trl.seams import explain_trainer

_NOT_CALLED = (
    "The head of this model has not been called. Run a step before explain. Code that reads the head's weight itself, "
    "as TRL's trainers do, never calls it: for those, use patch_trl"
)


def explain(fn: Callable[..., Any]) -> str:
    """Returns a table of the losses in a function or a model: what was fused, where it runs, and why not.

    A second table has each fused head's shape, path, GEMMs and scratch memory in its last step.

    Args:
        fn: what `thunder.jit`, `thunder.compile`, `thunderfx` or `loss_only` returned, or the `ThunderCompiler` given
            to `torch.compile`; or a model under `defer_logits`, or `functional.deferred_linear`, for the last step.
            It must have been called. Or a trainer of TRL's, for all calls since `patch_trl`.

    Raises:
        TypeError: if it is none of these.
        RuntimeError: if it has not been called.
    """
    has_thunder = "thunder_lossfuse._thunder.executor" in sys.modules
    compiled = importlib.import_module("thunder_lossfuse._thunder.report") if has_thunder else None
    if found := explain_deferred(fn) or explain_trainer(fn) or (compiled and compiled.explain_compiled(fn)):
        return found
    if fn is deferred_linear:
        raise RuntimeError("deferred_linear has not been called. Run a step before explain")
    if deferrals(fn):
        raise RuntimeError(_NOT_CALLED)
    raise TypeError(f"explain takes the result of thunder.jit, thunderfx or defer_logits, not a {type(fn).__name__}")
