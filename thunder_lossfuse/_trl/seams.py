"""All that touches TRL's private names. It has no public hook, so two functions are replaced where it looks them up."""

import importlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.report import PrecisionLog, Row, noted, table
from thunder_lossfuse._ops import sharded
from thunder_lossfuse._ops.checks import checked_budget, permits_fp8
from thunder_lossfuse._planner.costs import heads_table
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._platform.versions import series
from thunder_lossfuse._trl import comparison
from thunder_lossfuse._trl.comparison import Results
from thunder_lossfuse._trl.heads import Heads, Unsuited


class _Seam(NamedTuple):
    modules: tuple[str, ...]  # TRL looks the function up in the first that has it
    name: str
    method: str  # of `Heads`
    tiny_calls: Callable[[], list[dict[str, Any]]]


_SEAMS = (
    _Seam(("trl.trainer.utils",), "_ChunkedLogProbFunction", "log_probs", comparison.log_prob_calls),
    _Seam(
        ("trl.trainer.distillation_trainer", "trl.kernels.chunked_divergence"),
        "ChunkedDivergenceFunction",
        "divergence",
        comparison.divergence_calls,
    ),
)
_WITHOUT_CPU_PATH = "1.15"  # its functions are Triton kernels alone
_CPU = torch.device("cpu")
_replaced: dict[tuple[Any, str], "_Replacement"] = {}


class _Replacement:
    """Stands for an autograd function of TRL's, which calls only its `apply`. Raises `Unsuited` if it cannot."""

    def __init__(self, theirs: object, seam: _Seam, heads: Heads, has_cpu_path: bool) -> None:
        if not (isinstance(theirs, type) and issubclass(theirs, torch.autograd.Function)):
            raise Unsuited(f"{seam.name} is missing, as before TRL 1.15, or something else has replaced it")
        self.theirs: Any = theirs
        self.precision, self.walks = heads.precision, heads.walks
        self.calls, self._seam, self._ours = Counter[Row](), seam, getattr(heads, seam.method)
        self._signature = inspect.signature(partial(theirs.forward, None))
        self._known = inspect.signature(self._ours).parameters
        self._check_parameters()
        # Later releases append results, which are None unless an argument asks for them.
        self._result_count = 2 if seam.method == "divergence" else 5 + ("score_ids" in self._signature.parameters)
        self._difference: str | None = None
        self._has_cpu_path, self._is_compared = has_cpu_path, False
        # To compare on a GPU now would make a context on the first one in each rank.
        self._compare_if_possible(_CPU)
        if self._difference:
            raise Unsuited(self._difference)

    @torch.compiler.disable
    def apply(self, *args: Any) -> Any:
        hidden, source = args[0], self.theirs.__name__
        if not len(hidden):  # no token counts
            return self._apply_theirs(args)
        self._compare_if_possible(hidden.device)
        try:
            if self._difference:
                raise Unsuited(self._difference)
            with torch_internals.unseen_by_checkpoints(), _gathered(args):
                result = self._run(self._ours, *args)
        except Unsuited as reason:
            row = Row(self._seam.method, source, "-", "TRL", f"fallback: {reason}")
            if not self.calls[row]:
                warnings.warn(f"thunder_lossfuse: TRL's own head runs, as {reason}", stacklevel=1)
            self.calls[row] += 1
            return self._apply_theirs(args)
        fused = "linear, sharded classes" if sharded.has_dtensor(args[1:2]) else "linear"
        self.calls[Row(self._seam.method, source, fused, "Triton" if hidden.is_cuda else "torch")] += 1
        return result

    def _apply_theirs(self, args: tuple[Any, ...]) -> Any:
        return self.theirs.apply(*map(sharded.whole, args))

    def _check_parameters(self) -> None:
        """Each side must have all that the other needs."""
        for own, others in ((self._known, self._signature.parameters), (self._signature.parameters, self._known)):
            if missing := [
                name for name, parameter in own.items() if parameter.default is parameter.empty and name not in others
            ]:
                raise Unsuited(f"{self._seam.name} has other parameters than patch_trl knows: {', '.join(missing)}")

    def _bound(self, *args: object, **kwargs: object) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def _run(self, ours: Callable[..., Results], /, *args: object, **kwargs: object) -> Results:
        named = self._bound(*args, **kwargs)
        for name in named.keys() - self._known.keys():
            given, default = named.pop(name), self._signature.parameters[name].default
            if given is not default and (isinstance(given, Tensor) or given != default):
                raise Unsuited(f"patch_trl does not know its argument {name}")
        results = ours(**named)
        return (*results, *[None] * (self._result_count - len(results)))[: self._result_count]

    def _compare_if_possible(self, device: torch.device) -> None:
        if not self._is_compared and (self._has_cpu_path or device.type == "cuda"):
            self._is_compared, self._difference = True, self._compare(device)

    def _compare(self, device: torch.device) -> str | None:
        """Runs TRL's function on this device, and ours on the CPU, where it compiles nothing."""
        ours, known = partial(self._run, getattr(Heads(None), self._seam.method)), self._signature.parameters
        for call in self._seam.tiny_calls():
            try:
                expected = comparison.results_and_gradients(self._run_theirs, call, known, device)
            except Exception as error:  # a changed function may fail in any way
                return f"{self._seam.name} fails on the arguments that patch_trl knows ({error!r})"
            self._result_count = len(expected[0])
            if not all(map(comparison.are_alike, comparison.results_and_gradients(ours, call, known, _CPU), expected)):
                return f"{self._seam.name} computes something else than patch_trl knows"
        return None

    def _run_theirs(self, **named: object) -> Results:
        return self.theirs.apply(*self._bound(**named).values())


def patch_trl(
    enabled: bool = True, *, memory_budget: int | None = None, grad_precision: Literal["fp8"] | None = None
) -> bool:
    """Makes TRL's SFT, DPO, GRPO, KTO, RLOO and distillation trainers run on the fused head, and says whether they do.

    It applies to all trainers of the process, built before or after. It first compares TRL's functions with its own.
    If they differ, it warns and changes nothing.

    Args:
        enabled: False gives TRL its own functions back.
        memory_budget: bytes of scratch memory. Less is slower; None takes what TRL's own head would.
        grad_precision: "fp8" lets the gradients' GEMMs take the softmax's tail in 8 bits, where that is quicker.

    Raises:
        ImportError: if TRL is not installed.
        TypeError: if `enabled` is no bool.
        ValueError: if the budget is no positive integer, or for any other `grad_precision`.
    """
    if type(enabled) is not bool:
        raise TypeError(f"patch_trl applies to all trainers, and takes True or False, not a {type(enabled).__name__}")
    memory_budget, precision = checked_budget(memory_budget), PrecisionLog() if permits_fp8(grad_precision) else None
    while _replaced:
        (module, name), function = _replaced.popitem()
        setattr(module, name, function.theirs)
    if not enabled:
        return False
    try:
        version = importlib.import_module("trl").__version__
    except ImportError as error:
        raise ImportError("patch_trl needs TRL. Install thunder-lossfuse with its extra, [trl]") from error
    heads, found = Heads(memory_budget, precision), dict[tuple[Any, str], _Replacement]()
    try:
        for seam in _SEAMS:
            module = _home_of(seam)
            theirs = getattr(module, seam.name, None)
            found[module, seam.name] = _Replacement(theirs, seam, heads, series(version) != _WITHOUT_CPU_PATH)
    except Unsuited as reason:
        warnings.warn(f"thunder_lossfuse: TRL {version} keeps its own head, as {reason}", stacklevel=2)
        return False
    for (module, name), function in found.items():
        setattr(module, name, function)
    _replaced.update(found)
    _leave_split_heads_to_us()
    return True


def _gathered(args: Sequence[object]) -> AbstractContextManager[Any]:
    """Under DeepSpeed's ZeRO-3, TRL's divergence gathers its weights itself."""
    if not (sharded_by_zero := [arg for arg in args if hasattr(arg, "ds_id")]):
        return nullcontext()
    return importlib.import_module("trl.trainer.utils").maybe_gather_lm_head_ctx(*sharded_by_zero)


@cache
def _leave_split_heads_to_us() -> None:
    """Just before it calls one of its two functions, TRL gathers a weight that is a DTensor.

    That is right for FSDP's shards. The ranks of a mesh dimension named "tp" have the same tokens, and keep theirs.
    """
    if not torch.distributed.is_available():
        return
    stock = sharded.DTENSOR.full_tensor

    @wraps(stock)
    def full_tensor(self: Any, **options: Any) -> Any:
        if (
            not torch.compiler.is_compiling()
            and _is_called_by_trl(inspect.currentframe())
            and sharded.split_of(self, 0)
        ):
            names = self.device_mesh.mesh_dim_names or ()
            if any(name == "tp" and not own.is_replicate() for name, own in zip(names, self.placements, strict=False)):
                return self
        return stock(self, **options)

    sharded.DTENSOR.full_tensor = full_tensor


def _is_called_by_trl(frame: Any) -> bool:
    """Whether the caller is a function of TRL's that names one of those that are replaced."""
    is_trls = frame.f_back.f_globals.get("__name__", "").startswith("trl.")
    return is_trls and any(name in frame.f_back.f_code.co_names for _, name in _replaced)


def _home_of(seam: _Seam) -> ModuleType | None:
    for path in seam.modules:
        with suppress(ImportError):  # an older release lacks the module
            if hasattr(module := importlib.import_module(path), seam.name):
                return module
    return None


def explain_trainer(trainer: object) -> str | None:
    """Returns None unless it is one of TRL's trainers. The table counts the calls of all of them."""
    if not any(kind.__module__.startswith("trl.trainer.") for kind in type(trainer).__mro__):
        return None
    if_empty = "No trainer has run its head since patch_trl." if _replaced else "TRL runs its own head. See patch_trl."
    calls = sum((noted(own.calls, own.precision) for own in _replaced.values()), Counter[Row]())
    logs = dict.fromkeys(log for own in _replaced.values() for log in own.walks.values())
    return table(calls, if_empty, heads_table(logs))
