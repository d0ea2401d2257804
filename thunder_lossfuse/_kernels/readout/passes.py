"""The forward and the backward kernel, and their launches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._core.query import RESCALED_STUDENT, STUDENT, TEACHER, Readout
from thunder_lossfuse._kernels import preparation
from thunder_lossfuse._kernels.calls import Outputs
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.preparation import write_unless_prepared
from thunder_lossfuse._kernels.readout.gradient import write_gradient
from thunder_lossfuse._kernels.readout.job import FIRST_VALUE, MASS, PREPARED, Job, Statistics, has_mixture, stats_of
from thunder_lossfuse._kernels.readout.values import completed, read_rows
from thunder_lossfuse._kernels.strided import Launch, launcher, new, new_like, read, written
from thunder_lossfuse._kernels.tiles import FIRST, ONLY, SECOND, load_row_values, own_rows, valid_rows


@triton.jit
def readout_forward(grid: Grid, job: Job) -> None:
    row, exists = own_rows(grid)
    valid = valid_rows(job, row, exists)
    expected_grad = 0.0 if job.expected_grad is None else tl.load(job.expected_grad + 1).to(grid.dtype)
    stats = read_rows(grid, job, row, valid, FIRST if job.gradient is not None or has_mixture(job.statistics) else ONLY)
    stats = completed(grid, job, row, valid, stats)
    row_max, excesses, mass, values, overlaps = stats
    factor = tl.zeros_like(mass) + expected_grad

    kept = stats_of(job, row)
    for which in tl.static_range(3):
        tl.store(kept + 2 * which, row_max[which], exists)
        tl.store(kept + 2 * which + 1, excesses[which], exists)
    tl.store(kept + MASS, mass, exists)
    tl.store(kept + PREPARED, factor, exists)
    for place in tl.static_range(job.count):
        tl.store(kept + FIRST_VALUE + place, values[place], exists)
        if has_mixture(job.statistics):
            tl.store(kept + FIRST_VALUE + job.count + place, overlaps[place], exists)

    if job.expected_grad is not None:
        rows = exists & (factor == factor)  # none if no grad_output is expected
        write_gradient(grid, job, row, rows, valid, factor, stats, SECOND)
    if job.grad_output is not None:
        factor = load_row_values(grid, job.grad_output, row * 0 if job.sums else row, exists)
        tl.debug_barrier()  # the gradient replaces logits that another warp may still read
        write_gradient(grid, job, row, exists, valid, factor, stats, SECOND)


@triton.jit
def _write_from_statistics(grid: Grid, job: Job) -> None:
    row, exists = own_rows(grid)
    kept = stats_of(job, row)
    row_max = [load_row_values(grid, kept, 2 * which, exists) for which in (0, 1, 2)]
    excesses = [load_row_values(grid, kept, 2 * which + 1, exists) for which in (0, 1, 2)]
    values: tl.tuple = ()
    for place in tl.static_range(job.count):
        values += (load_row_values(grid, kept, FIRST_VALUE + place, exists),)
    overlaps = values
    if has_mixture(job.statistics):
        overlaps = ()
        for place in tl.static_range(job.count):
            overlaps += (load_row_values(grid, kept, FIRST_VALUE + job.count + place, exists),)
    stats = (row_max, excesses, load_row_values(grid, kept, MASS, exists), values, overlaps)
    factor = (
        1.0 if job.grad_output is None else load_row_values(grid, job.grad_output, row * 0 if job.sums else row, exists)
    )
    write_gradient(grid, job, row, exists, valid_rows(job, row, exists), factor, stats, ONLY)


@triton.jit
def readout_backward(grid: Grid, job: Job) -> None:
    write_unless_prepared(_write_from_statistics, grid, job, job.stats + PREPARED)


def _launch(kernel: triton.JITFunction, task: Readout, passes: Passes, **fields: Any) -> Launch:
    query, shape, weights, rescaled = task.query, task.logits.shape, task.class_weights, fields.pop("rescaled")
    job = Job(
        read(task.logits, query.scalings[STUDENT]),
        None if rescaled is None else read(rescaled, query.scalings[RESCALED_STUDENT]),
        None if task.teacher is None else read(task.teacher, query.scalings[TEACHER]),
        read(None if weights is None else weights.expand(shape)),
        valid=task.valid,
        columns=query.columns,
        count=len(query.statistics),
        statistics=Statistics(query.statistics, query.row_scales),
        sums=query.is_summed,
        **fields,
    )
    return Launch(kernel, job, len(shape) - 1, query.dtype, passes)


@launcher
def _forward(task: Readout, gradient: Tensor | None, **rest: object) -> Launch:
    stats = new((*task.logits.shape[:-1], task.query.columns), task.query.dtype)
    # The tile decides the order of the sums, so it must not depend on whether this call prepares.
    passes = Passes.READ_THEN_WRITE if task.query.is_summed or gradient is not None else Passes.READ
    return _launch(readout_forward, task, passes, stats=stats, gradient=written(gradient), **rest)


@launcher
def _backward(task: Readout, gradient: Tensor | None, addend: Tensor | None, **rest: object) -> Launch:
    output = written(new_like(task.logits) if gradient is None else gradient)
    passes = Passes.WRITE if rest.get("expected_grad") is None else Passes.SELDOM_WRITE
    return _launch(readout_backward, task, passes, gradient=output, addend=read(addend), **rest)


def _vectors(task: Readout, writes: bool = True) -> dict[str, object]:
    """A launcher takes no tuples of tensors, so each kind stands side by side in one."""
    is_rescaled = any(RESCALED_STUDENT in (statistic.p, statistic.q) for statistic in task.query.statistics)
    named: dict[str, object] = {"rescaled": task.logits if is_rescaled else None}
    for name, vectors in (("label", task.labels), ("weight", task.weights * writes), ("constant", task.constants)):
        named[f"{name}s"] = torch.stack(vectors, -1) if len(vectors) > 1 else vectors[0] if vectors else None
        named[f"{name}_count"] = len(vectors)
    return named


def forward(task: Readout, prepare: bool = False) -> Outputs:
    gradient, expected = preparation.reserve(task.logits, -1) if prepare else (None, None)
    writes = expected is not None
    made = _forward(task, gradient=gradient if writes else None, expected_grad=expected, **_vectors(task, writes))
    return Outputs(task.query.results(made["stats"]), made["stats"], gradient)


def backward(
    task: Readout,
    stats: Tensor,
    grad_output: Tensor | None,
    addend: Tensor | None = None,
    prepared: Tensor | None = None,
) -> Tensor:
    """Returns the logits' gradient for the task's weights times `grad_output`. `prepared` excludes an `addend`."""
    gradient, expected = preparation.claim(prepared, -1)
    given = {"expected_grad": expected, "stats": stats, "grad_output": grad_output}
    return _backward(task, gradient=gradient, addend=addend, **given, **_vectors(task))["gradient"]


def forward_tile(task: Readout, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
    writes = grad_output is not None
    made = _forward(task, gradient=out if writes else None, grad_output=grad_output, **_vectors(task, writes))
    return made["stats"], made["stats"]


def backward_tile(task: Readout, stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
    _backward(task, gradient=out, addend=None, stats=stats, grad_output=grad_output, **_vectors(task))
