"""All that touches TRL's private names. It has no public hook, so two functions are replaced where it looks them up."""

import importlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from thunder_lossfuse._core.report import Row, table
from thunder_lossfuse._ops.arguments import check_budget
from thunder_lossfuse._platform.versions import series
from thunder_lossfuse._trl.heads import Heads, Unsuited

_KNOWN = "1.20"
# The module and the name by which TRL finds each function, and our method for it.
_SEAMS = (
    ("trl.trainer.utils", "_ChunkedLogProbFunction", "log_probs"),
    ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", "divergence"),
)
_replaced: dict[tuple[Any, str], "_Function"] = {}


class _Function:
    """Stands for an autograd function of TRL's, which calls only its `apply`."""

    def __init__(self, theirs: Any, ours: Callable[..., Any]) -> None:
        self.theirs, self._ours, self.calls = theirs, ours, Counter[Row]()
        self._signature = inspect.signature(theirs.forward)

    @torch.compiler.disable
    def apply(self, *args: Any) -> Any:
        hidden, source = args[0], self.theirs.__name__
        if not len(hidden):  # no token counts
            return self.theirs.apply(*args)
        bound = self._signature.bind(None, *args)
        bound.apply_defaults()
        try:
            result = self._ours(*bound.args[1:])
        except Unsuited as reason:
            row = Row(self._ours.__name__, source, "-", "TRL", f"fallback: {reason}")
            if not self.calls[row]:
                warnings.warn(f"thunder_lossfuse: TRL's own head runs, as {reason}", stacklevel=1)
            self.calls[row] += 1
            return self.theirs.apply(*args)
        self.calls[Row(self._ours.__name__, source, "linear", "Triton" if hidden.is_cuda else "torch")] += 1
        return result


def patch_trl(enabled: bool = True, *, memory_budget: int | None = None) -> bool:
    """Makes TRL's SFT, DPO, GRPO, KTO, RLOO and distillation trainers run on the fused head, and says whether they do.

    It applies to all trainers of the process, built before or after. On a TRL that it does not know, it warns and
    changes nothing.

    Args:
        enabled: False gives TRL its own functions back.
        memory_budget: bytes of scratch memory. Less is slower; None takes what TRL's own head would.

    Raises:
        ImportError: if TRL is not installed.
        TypeError: if `enabled` is no bool.
        ValueError: if the budget is no positive integer.
    """
    if type(enabled) is not bool:
        raise TypeError(f"patch_trl applies to all trainers, and takes True or False, not a {type(enabled).__name__}")
    check_budget(memory_budget)
    while _replaced:
        (module, name), function = _replaced.popitem()
        setattr(module, name, function.theirs)
    if not enabled:
        return False
    try:
        version = importlib.import_module("trl").__version__
    except ImportError as error:
        raise ImportError("patch_trl needs TRL. Install thunder-lossfuse with its extra, [trl]") from error
    heads = Heads(memory_budget)
    if reason := _why_unknown(version, heads):
        warnings.warn(f"thunder_lossfuse: TRL's trainers keep their own head, as {reason}", stacklevel=2)
        return False
    for path, name, method in _SEAMS:
        module = importlib.import_module(path)
        _replaced[module, name] = _Function(getattr(module, name), getattr(heads, method))
        setattr(module, name, _replaced[module, name])
    return True


def _why_unknown(version: str, heads: Heads) -> str | None:
    if series(version) != _KNOWN:
        return f"patch_trl knows TRL {_KNOWN}, and this is {version}"
    for path, name, method in _SEAMS:
        theirs: Any = getattr(importlib.import_module(path), name, None)
        if not (isinstance(theirs, type) and issubclass(theirs, torch.autograd.Function)):
            return f"{path}.{name} is missing, or something else has replaced it"
        if [*inspect.signature(theirs.forward).parameters][1:] != [
            *inspect.signature(getattr(heads, method)).parameters
        ]:
            return f"{path}.{name} has other parameters than in TRL {_KNOWN}"
    return None


def explain_trainer(trainer: object) -> str | None:
    """Returns None unless it is one of TRL's trainers. The table counts the calls of all of them."""
    if not any(each.__module__.startswith("trl.trainer.") for each in type(trainer).__mro__):
        return None
    if_empty = "No trainer has run its head since patch_trl." if _replaced else "TRL runs its own head. See patch_trl."
    return table(sum((each.calls for each in _replaced.values()), Counter[Row]()), if_empty)
