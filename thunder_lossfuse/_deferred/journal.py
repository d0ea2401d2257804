"""What a head's last step did: for `explain`, for the warning, and to plan the next step."""

import inspect
import os
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from types import FrameType
from typing import Any

from thunder_lossfuse._core.report import Row
from thunder_lossfuse._deferred.quantities import Formula
from thunder_lossfuse._platform import torch_internals


class Journal:
    def __init__(self) -> None:
        self.rows: Counter[Row] | None = None  # None until the head is called
        self.awaits_backward = False
        self.is_unexplained = False  # the head has been entered, and has not come to a linear layer yet
        # Eager cannot look ahead, so the last call's readers are expected again.
        self.later_formulas: dict[bool, dict[Formula, None]] = {False: {}, True: {}}  # by whether the call trains
        self.shares_backward = False  # the gradient was not a cross-entropy's alone, so that should not prepare it
        self.last_calls: deque[weakref.ref[Any]] = deque(maxlen=2)
        self._warned: set[str] = set()

    def begin_call(self) -> None:
        """A step lasts until a backward pass, or for one call that needs none."""
        if self.rows is None or (not self.awaits_backward and torch_internals.backward_pass() < 0):
            self.rows = Counter()
        self.is_unexplained = False

    def note_fused(self, loss: str, steps: Sequence[str], uses_kernels: bool) -> None:
        self._note(Row(loss, os.path.basename(_users_line()), ", ".join(steps), "Triton" if uses_kernels else "torch"))

    def note_whole(self, reason: str, trains: bool) -> None:
        line = _users_line()
        self._note(Row("logits", os.path.basename(line), "-", "torch", f"made whole: {reason}"))
        if trains and line not in self._warned:
            self._warned.add(line)
            warnings.warn(f"thunder_lossfuse: the logits were made whole at {line}: {reason}", stacklevel=1)

    def _note(self, row: Row) -> None:
        assert self.rows is not None
        self.rows[row] += 1


def _users_line() -> str:
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "thunder_lossfuse"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"
