"""A readout, traced from its formulas."""

from dataclasses import replace

from thunder.core import dtypes, prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy

from thunder_lossfuse import _formulas
from thunder_lossfuse._backends.primitives import Backward, filled
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._tasks import FIRST_VALUE_COLUMN, Readout


def _positions(task: Readout) -> TensorProxy:
    return prims.iota(task.scores.shape[-1], start=0, step=1, device=task.scores.device, dtype=dtypes.int64)


def trace(task: Readout) -> tuple[tuple[TensorProxy, ...], Backward]:
    with langctx(Languages.TORCH):
        # Adding zeros avoids the same crashes of nvFuser as in `rows.row_max`.
        scores = task.scores + filled(task.scores.shape, 0.0, task.scores, task.scores.dtype)
        stats = _formulas.statistics(replace(task, scores=scores), _positions(task))

    def backward(weights: tuple[TensorProxy, ...], factor: TensorProxy | None) -> tuple[TensorProxy]:
        with langctx(Languages.TORCH):
            gradient = _formulas.gradient(replace(task, weights=weights), _positions(task), stats, factor)
        return (cast(gradient, task.scores.dtype),)

    # New tensors, as the program may change them in place.
    return tuple(prims.squeeze(value + 0, task.dims) for value in stats[FIRST_VALUE_COLUMN:]), backward
