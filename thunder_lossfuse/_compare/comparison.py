"""`compare`: the user's own step, in eager and with deferred logits."""

import inspect
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from thunder_lossfuse._compare import meters
from thunder_lossfuse._compare.state import State
from thunder_lossfuse._core.report import Table, in_mebibytes
from thunder_lossfuse._deferred import linear
from thunder_lossfuse._deferred.hooks import deferrals
from thunder_lossfuse._deferred.models import defer_logits, explain_logs, restore_logits
from thunder_lossfuse._deferred.step_log import StepLog

_TIMED_TURNS = 5
_OUT_OF_MEMORY = "out of memory"
_NOT_CALLED = "The step has not called the model's head. Name the layer that makes the logits, with head="


def compare(model: nn.Module, step: Callable[..., Tensor], *, head: nn.Module | str | None = None) -> str:
    """Runs a training step in eager and under `defer_logits`, and returns a table of what that gains.

    It has each one's time and peak memory, the differences in the loss and the gradients, and `explain`'s rows.
    The model, its gradients and the random state are left as they were.

    Args:
        model: if it is under `defer_logits` already, the options of that call apply.
        step: returns the loss of one batch, always the same. It takes no argument, or the model.
        head: as for `defer_logits`. A step that calls `deferred_linear` needs none.

    Raises:
        TypeError: if `model` is no module, or `step` does not return a loss.
        ValueError: if no head is found.
    """
    return compared(model, step, head, progress=iter)


@dataclass
class _Contender:
    """Once it has run out of memory, it takes no more turns."""

    is_deferred: bool
    fits: bool = True
    loss: float = math.nan
    grads: dict[Tensor, Tensor] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median_seconds(self) -> float:
        """Leaves out the second step, which may still compile for what the first has taught the predictor."""
        return statistics.median(self.seconds[1:])


def compared(
    model: nn.Module, step: Any, head: nn.Module | str | None, progress: Callable[[Sequence[Any]], Iterable[Any]]
) -> str:
    """`progress` may show how far the runs have come."""
    if not isinstance(model, nn.Module) or not callable(step):
        raise TypeError("compare takes a torch.nn.Module, and a function that returns its loss")
    runner = _Runner(model, partial(step, model) if _needs_an_argument(step) else step)
    eager, ours = _Contender(False), _Contender(True)
    tasks = runner.keep_results, *[runner.time] * (1 + _TIMED_TURNS), runner.measure_peak
    turns = [(task, own) for turn, task in enumerate(tasks) for own in (ours, eager)[:: -1 if turn % 2 else 1]]
    with ExitStack() as stack:
        stack.callback(runner.state.restore)
        no_head = stack.enter_context(_deferring(model, head))
        for task, contender in progress(turns):
            runner.take_turn(task, contender)
            if not (report := _explained(model)) and ours.fits:
                raise no_head or ValueError(_NOT_CALLED)
    return Table("\n\n".join(filter(None, (_costs(eager, ours), _differences(eager, ours), report))))


def _needs_an_argument(step: Callable[..., object]) -> bool:
    try:
        inspect.signature(step).bind()
    except TypeError:
        return True
    return False


def _explained(model: nn.Module) -> str | None:
    return explain_logs([*(own.log for _, own in deferrals(model)), *linear.logs.values()], model)


@contextmanager
def _deferring(model: nn.Module, head: nn.Module | str | None) -> Iterator[ValueError | None]:
    """Gives each head a log of its own meanwhile. Yields the error if none is found, which the step may not need."""
    earlier, earlier_logs, no_head = {own: own.log for _, own in deferrals(model)}, linear.logs, None
    if earlier and head is not None:
        raise ValueError("This model is under defer_logits already, so compare takes no head")
    try:
        if not earlier:
            defer_logits(model, head=head)
    except ValueError as error:
        if head is not None:
            raise
        no_head = error
    for deferral in earlier:
        deferral.log = StepLog(deferral.permits_fp8)
    linear.logs = {}
    try:
        yield no_head
    finally:
        linear.logs, linear.is_on = earlier_logs, True
        for deferral, log in earlier.items():
            deferral.log, deferral.is_on = log, True
        if not earlier:
            restore_logits(model)


class _Runner:
    def __init__(self, model: nn.Module, step: Callable[[], Any]) -> None:
        self._model, self._step, self.state = model, step, State(model)
        self._gpus = list({own.device for own in model.parameters() if own.is_cuda})

    def take_turn(self, task: Callable[[_Contender], None], contender: _Contender) -> None:
        if not contender.fits:
            return
        linear.is_on = contender.is_deferred
        for _, deferral in deferrals(self._model):
            deferral.is_on = contender.is_deferred
        self.state.reset()
        try:
            task(contender)
        except torch.OutOfMemoryError:
            contender.fits = False

    def keep_results(self, contender: _Contender) -> None:
        loss = self._loss()
        self.state.set_aside_grads_behind(loss)
        loss.backward()
        contender.loss = loss.item()
        contender.grads = {own: own.grad.to("cpu") for own in self.state.trained if own.grad is not None}

    def time(self, contender: _Contender) -> None:
        contender.seconds.append(meters.seconds(lambda: self._loss().backward(), self._gpus))

    def measure_peak(self, contender: _Contender) -> None:
        contender.peak_bytes = meters.peak_bytes(lambda: self._loss().backward(), self._gpus)

    def _loss(self) -> Tensor:
        with torch.enable_grad():
            loss = self._step()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise TypeError("The step must return its loss: a tensor of one element that needs a gradient")
        return loss


def _costs(eager: _Contender, ours: _Contender) -> str:
    def row(name: str, own: _Contender) -> list[str]:
        if not own.fits:
            return [name, _OUT_OF_MEMORY]
        return [
            name,
            f"{1000 * own.median_seconds:.1f} ms",
            in_mebibytes(own.peak_bytes),
            f"{own.loss:.6g}",
        ]

    rows = [row("eager", eager), row("lossfuse", ours)]
    if eager.fits and ours.fits:
        speed = eager.median_seconds / ours.median_seconds
        rows.append(["gain", f"{speed:.2f}×", f"{eager.peak_bytes / max(ours.peak_bytes, 1):.2f}×"])
    return tabulate([[*own, "", ""][:4] for own in rows], ("", "time", "peak memory", "loss"), disable_numparse=True)


def _differences(eager: _Contender, ours: _Contender) -> str:
    if not (eager.fits and ours.fits):
        names = [name for name, own in (("eager", eager), ("lossfuse", ours)) if not own.fits]
        return f"No results are compared, as {' and '.join(names)} ran out of memory."
    error = total = 0.0
    for tensor in {*eager.grads, *ours.grads}:
        theirs, own = (contender.grads.get(tensor, torch.zeros(())).float().to_dense() for contender in (eager, ours))
        error, total = error + (own - theirs).norm().item() ** 2, total + theirs.norm().item() ** 2
    of_loss, of_grads = _relative(abs(ours.loss - eager.loss), abs(eager.loss)), _relative(error, total) ** 0.5
    return f"Relative to eager's, the loss differs by {of_loss:.1e}, and the gradients by {of_grads:.1e}."


def _relative(difference: float, size: float) -> float:
    return difference / size if size else math.inf if difference else 0.0
