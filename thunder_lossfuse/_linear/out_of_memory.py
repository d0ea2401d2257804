"""Tells the user which setting bounds the memory that a fused linear layer did not get."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def naming_the_budget(function: _Function) -> _Function:
    """For a function whose first argument is a task."""

    @wraps(function)
    def call(task: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(task, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            if hasattr(task.scores, "budget"):
                cure = f"A smaller memory_budget (now {task.scores.budget}) bounds its scratch memory, in bytes"
                error.args = (f"thunder_lossfuse: the fused linear layer ran out of memory. {cure}.\n{error}",)
            raise

    return cast(_Function, call)
