"""The tasks in Thunder prims: nvFuser fuses them on a GPU, and torch runs them elsewhere."""

from typing import Any

from thunder.core import dtypes, prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, Readout
from thunder_lossfuse._core.tasks import CrossEntropy, Softmax, Task
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._thunder.decomposition import cross_entropy, divergence, softmax
from thunder_lossfuse._thunder.traces.primitives import Backward, filled


def trace(task: Task) -> tuple[Any, Backward]:
    if isinstance(task, Readout):
        return _readout(task)
    if isinstance(task, CrossEntropy):
        return cross_entropy.over_labels(task) if task.soft is None else cross_entropy.over_probabilities(task)
    return getattr(softmax, task.form)(task) if isinstance(task, Softmax) else divergence.kl_div(task)


def _positions(task: Readout) -> TensorProxy:
    return prims.iota(task.logits.shape[-1], start=0, step=1, device=task.logits.device, dtype=dtypes.int64)


def _readout(task: Readout) -> tuple[tuple[TensorProxy, ...], Backward]:
    """Traces the formulas that the CPU's chunks run."""
    with langctx(Languages.TORCH):
        # Adding zeros avoids the same crashes of nvFuser as in `rows.row_max`.
        logits = task.logits + filled(task.logits.shape, 0.0, task.logits, task.logits.dtype)
        stats = formulas.row_stats(task._replace(logits=logits), _positions(task))

    def backward(weights: tuple[TensorProxy, ...], factor: TensorProxy | None) -> tuple[TensorProxy]:
        with langctx(Languages.TORCH):
            gradient = formulas.grad_logits(task._replace(weights=weights), _positions(task), stats, factor)
        return (cast(gradient, task.logits.dtype),)

    # New tensors, as the program may change them in place.
    values = stats[FIRST_VALUE_COLUMN:][: len(task.query.statistics)]
    return tuple(prims.squeeze(value + 0, task.dims) for value in values), backward
