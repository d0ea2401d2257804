"""What a head's last step did, for `explain` and for the warning; and its calls that are still held."""

import os
import threading
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.report import PrecisionLog, Row, WalkLog
from thunder_lossfuse._deferred.setbacks import Setback
from thunder_lossfuse._planner.predictor import Predictor
from thunder_lossfuse._platform import torch_internals

_MOST_HEADS = 1024  # of a step that `explain` shows, as a loop may never come to a backward pass
_REVISITED = 2  # earlier calls at each new one, so that none waits long and a long list of them costs no time


class Refused(str):
    """The reason for logits that became whole at a line that would also read them if they could stay deferred."""


class Asked(str):
    """The reason for logits that become whole later than the line that is the cause."""

    line: str


class _History(threading.local):
    """Another thread's calls may be in use, so each has its own."""

    def __init__(self) -> None:
        self.latest_call: weakref.ref[Any] | None = None
        self.latest_weight: weakref.ref[Tensor] | None = None
        self.earlier_calls: deque[weakref.ref[Any]] = deque()


class StepLog:
    def __init__(self, permits_fp8: bool = False) -> None:
        self.precision = PrecisionLog() if permits_fp8 else None
        self.rows, self.is_called = Counter[Row](), False
        self.heads = deque[WalkLog](maxlen=_MOST_HEADS)
        self.steps = 0  # that have ended in a backward pass
        self.predictor = Predictor()
        self.derived_predictors = defaultdict[int, Predictor](Predictor)  # by each head's place among its call's
        self.has_trained = False
        self.setbacks: dict[bool, Setback] = {}  # by whether the call trains
        self.frozen_calls = 0  # each of which is a step of its own
        torch_internals.let_compiled_autograd_add_none()  # a fused reader sends None through the stand-ins' history
        self._awaits_backward = False
        self._history = _History()
        self._warned: set[str] = set()

    def begin_call(self, trains: bool) -> None:
        """A step lasts until a backward pass, or for one call that needs none."""
        is_recomputed = torch_internals.backward_pass() >= 0
        self.is_called, self.has_trained = True, self.has_trained or trains
        self.frozen_calls += not trains
        if not (self._awaits_backward or is_recomputed):
            self.rows.clear()
            self.heads.clear()
        if not is_recomputed and self._history.earlier_calls:
            self._release_earlier_calls()

    def add_call(self, call: object, weight: Tensor, trains: bool) -> None:
        history = self._history
        if history.latest_call and history.latest_call() is not None:
            history.earlier_calls.append(history.latest_call)
        history.latest_call, history.latest_weight = weakref.ref(call), weakref.ref(weight)
        self._awaits_backward |= trains

    def is_latest(self, weight: Tensor) -> bool:
        """Whether the last call has this copy of the weight too."""
        return self._history.latest_weight is not None and self._history.latest_weight() is weight

    def end_step(self) -> None:
        self.steps, self._awaits_backward = self.steps + 1, False

    def end_step_with(self, logits: Tensor) -> None:
        """For logits that eager has computed."""
        self._awaits_backward = True
        logits.register_hook(lambda _: self.end_step())

    def note_setback(self, trains: bool, step: int, reason: str, line: str) -> None:
        earlier = self.setbacks.get(trains)
        if not (earlier and earlier.quiet < earlier.wait):
            self.setbacks[trains] = Setback.after(earlier, str(reason), line, type(reason) is not Refused, step)

    def setback_now(self, trains: bool) -> Setback | None:
        """A checkpoint's second run must do what its first did, so inside one the earlier steps do not count."""
        setback = self.setbacks.get(trains)
        if setback is None or torch_internals.is_in_checkpoint() or torch_internals.backward_pass() >= 0:
            return None
        return setback if setback.holds_in(self.steps if trains else self.frozen_calls) else None

    def _release_earlier_calls(self) -> None:
        """The latest is spared, since a loop holds its output until the next call returns."""
        calls, alive = self._history.earlier_calls, list[weakref.ref[Any]]()
        while calls and len(alive) < _REVISITED:
            # The newest first, which is the likeliest to have become due, and then the oldest.
            if (call := (ref := calls.popleft() if alive else calls.pop())()) is not None:
                call.release()
                alive.append(ref)
        calls.extend(alive)

    def note_fused(self, loss: str, steps: Iterable[str], device: torch.device) -> None:
        backend = "torch" if device.type == "cpu" else "Triton"
        self.rows[Row(loss, os.path.basename(torch_internals.callers_line()), ", ".join(steps), backend)] += 1

    def note_whole(self, reason: str, warns: bool, line: str | None = None) -> str:
        """Returns the line."""
        line = line or getattr(reason, "line", None) or torch_internals.callers_line()
        self.rows[Row("logits", os.path.basename(line), "-", "torch", f"made whole: {reason}")] += 1
        if warns and line not in self._warned:
            self._warned.add(line)
            warnings.warn(f"thunder_lossfuse: the logits were made whole at {line}: {reason}", stacklevel=1)
        return line
