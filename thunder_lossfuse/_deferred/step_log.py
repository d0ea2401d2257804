"""What a head's last step did, for `explain` and for the warning; and its calls that are still held."""

import inspect
import os
import threading
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.report import Row
from thunder_lossfuse._planner.predictor import Predictor
from thunder_lossfuse._platform import torch_internals

_REVISITED = 2  # earlier calls at each new one, so that none waits long and a long list of them costs no time


class _History(threading.local):
    """Another thread's calls may be in use, so each has its own."""

    def __init__(self) -> None:
        self.latest_call: weakref.ref[Any] | None = None
        self.latest_weight: weakref.ref[Tensor] | None = None
        self.earlier_calls: deque[weakref.ref[Any]] = deque()


class StepLog:
    def __init__(self) -> None:
        self.rows, self.is_called = Counter[Row](), False
        self.steps = 0  # that have ended in a backward pass
        self.predictor = Predictor()
        self._awaits_backward = False
        self._history = _History()
        self._warned: set[str] = set()

    def begin_call(self) -> None:
        """A step lasts until a backward pass, or for one call that needs none."""
        is_recomputed = torch_internals.backward_pass() >= 0
        self.is_called = True
        if not (self._awaits_backward or is_recomputed):
            self.rows.clear()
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
        self.rows[Row(loss, os.path.basename(_users_line()), ", ".join(steps), backend)] += 1

    def note_whole(self, reason: str, warns: bool) -> None:
        line = _users_line()
        self.rows[Row("logits", os.path.basename(line), "-", "torch", f"made whole: {reason}")] += 1
        if warns and line not in self._warned:
            self._warned.add(line)
            warnings.warn(f"thunder_lossfuse: the logits were made whole at {line}: {reason}", stacklevel=1)


def _users_line() -> str:
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "thunder_lossfuse"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"
