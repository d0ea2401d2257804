"""The tasks in Thunder prims: nvFuser fuses them on a GPU, and torch runs them elsewhere."""

from typing import Any

from thunder_lossfuse._backends.decomposition import cross_entropy, divergence, readout, softmax
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._tasks import CrossEntropy, Readout, Softmax, Task


def trace(task: Task) -> tuple[Any, Backward]:
    if isinstance(task, Readout):
        return readout.trace(task)
    if isinstance(task, CrossEntropy):
        return cross_entropy.over_labels(task) if task.soft is None else cross_entropy.over_probabilities(task)
    return getattr(softmax, task.form)(task) if isinstance(task, Softmax) else divergence.kl_div(task)
