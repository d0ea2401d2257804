"""The forward and the backward kernel, and their launches."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core.tasks import Outputs, Readout
from thunder_lossfuse._kernels import preparation
from thunder_lossfuse._kernels.launch import Launch, launcher, new, new_like, read, written
from thunder_lossfuse._kernels.layout import Grid, Passes
from thunder_lossfuse._kernels.logits import load_row_values, valid_rows
from thunder_lossfuse._kernels.preparation import write_unless_prepared
from thunder_lossfuse._kernels.readout.gradient import write_gradient
from thunder_lossfuse._kernels.readout.job import FIRST_VALUE, MASS, PREPARED, Job, Statistics, has_mixture, stats_of
from thunder_lossfuse._kernels.readout.later_sweeps import completed
from thunder_lossfuse._kernels.readout.values import read_rows
from thunder_lossfuse._kernels.tiles import FIRST, ONLY, SECOND, own_rows


@triton.jit
def readout_forward(grid: Grid, job: Job) -> None:
    row, exists = own_rows(grid)
    valid = valid_rows(job, row, exists)
    expected_upstream = 0.0 if job.expected_upstream is None else tl.load(job.expected_upstream + 1).to(grid.dtype)
    stats = read_rows(grid, job, row, valid, FIRST if job.gradient is not None or has_mixture(job.statistics) else ONLY)
    stats = completed(grid, job, row, valid, stats)
    largest, excesses, mass, values, overlaps = stats
    factor = tl.zeros_like(mass) + expected_upstream

    kept = stats_of(job, row)
    for which in tl.static_range(3):
        tl.store(kept + 2 * which, largest[which], exists)
        tl.store(kept + 2 * which + 1, excesses[which], exists)
    tl.store(kept + MASS, mass, exists)
    tl.store(kept + PREPARED, factor, exists)
    for place in tl.static_range(job.count):
        tl.store(kept + FIRST_VALUE + place, values[place], exists)
        if has_mixture(job.statistics):
            tl.store(kept + FIRST_VALUE + job.count + place, overlaps[place], exists)

    if job.expected_upstream is not None:
        rows = exists & (factor == factor)  # none if no upstream gradient is expected
        write_gradient(grid, job, row, rows, valid, factor, stats, SECOND)
    if job.upstream is not None:
        factor = load_row_values(grid, job.upstream, row, exists)
        tl.debug_barrier()  # the gradient replaces logits that another warp may still read
        write_gradient(grid, job, row, exists, valid, factor, stats, SECOND)


@triton.jit
def _write_from_statistics(grid: Grid, job: Job) -> None:
    row, exists = own_rows(grid)
    kept = stats_of(job, row)
    largest = [load_row_values(grid, kept, 2 * which, exists) for which in (0, 1, 2)]
    excesses = [load_row_values(grid, kept, 2 * which + 1, exists) for which in (0, 1, 2)]
    values: tl.tuple = ()
    for place in tl.static_range(job.count):
        values += (load_row_values(grid, kept, FIRST_VALUE + place, exists),)
    overlaps = values
    if has_mixture(job.statistics):
        overlaps = ()
        for place in tl.static_range(job.count):
            overlaps += (load_row_values(grid, kept, FIRST_VALUE + job.count + place, exists),)
    stats = (largest, excesses, load_row_values(grid, kept, MASS, exists), values, overlaps)
    factor = 1.0 if job.upstream is None else load_row_values(grid, job.upstream, row * 0 if job.sums else row, exists)
    write_gradient(grid, job, row, exists, valid_rows(job, row, exists), factor, stats, ONLY)


@triton.jit
def readout_backward(grid: Grid, job: Job) -> None:
    write_unless_prepared(_write_from_statistics, grid, job, job.stats + PREPARED)


def _launch(kernel: Any, task: Readout, passes: Passes, counts: tuple[int, ...], **fields: Any) -> Launch:
    shape, weights = task.logits.shape, task.class_weights
    job = Job(
        read(task.logits, task.scaling),
        read(fields.pop("rescaled"), task.second_scaling),
        read(task.teacher, task.teacher_scaling),
        read(None if weights is None else weights.expand(shape)),
        valid=task.valid,
        label_count=counts[0],
        weight_count=counts[1],
        constant_count=counts[2],
        columns=task.columns,
        count=len(task.statistics),
        statistics=Statistics(task.statistics, task.row_scales),
        **fields,
    )
    return Launch(kernel, job, len(shape) - 1, task.dtype, passes)


@launcher
def _forward(task: Readout, gradient: torch.Tensor | None, **rest: Any) -> Launch:
    stats = new((*task.logits.shape[:-1], task.columns), task.dtype)
    # The tile decides the order of the sums, so it must not depend on whether this call prepares.
    passes = Passes.READ_THEN_WRITE if task.sums or gradient is not None else Passes.READ
    return _launch(readout_forward, task, passes, stats=stats, gradient=written(gradient), **rest)


@launcher
def _backward(task: Readout, gradient: torch.Tensor | None, addend: torch.Tensor | None, **rest: Any) -> Launch:
    output = written(new_like(task.logits) if gradient is None else gradient)
    passes = Passes.WRITE if rest.get("expected_upstream") is None else Passes.SELDOM_WRITE
    return _launch(readout_backward, task, passes, gradient=output, addend=read(addend), sums=task.sums, **rest)


def _side_by_side(vectors: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
    return torch.stack(vectors, -1) if len(vectors) > 1 else vectors[0] if vectors else None


def _arguments(task: Readout, writes: bool) -> dict[str, Any]:
    """A launcher takes no tuples of tensors, and finds each field of a job by its name."""
    return {
        "labels": _side_by_side(task.labels),
        "weights": _side_by_side(task.weights if writes else ()),
        "constants": _side_by_side(task.constants),
        "counts": (len(task.labels), len(task.weights), len(task.constants)),
        "rescaled": None if task.second_scaling is None else task.logits,
    }


def forward(task: Readout, prepare: bool = False) -> Outputs:
    gradient, expected_upstream = preparation.reserve(task.logits, -1) if prepare else (None, None)
    writes = expected_upstream is not None
    made = _forward(
        task, gradient=gradient if writes else None, expected_upstream=expected_upstream, **_arguments(task, writes)
    )
    return Outputs(task.results(made["stats"]), made["stats"], gradient)


def backward(
    task: Readout,
    stats: torch.Tensor,
    upstream: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    prepared: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the logits' gradient for the task's weights times `upstream`. `prepared` excludes an `addend`."""
    gradient, expected_upstream = preparation.claim(prepared, -1)
    given = {
        "gradient": gradient,
        "addend": addend,
        "expected_upstream": expected_upstream,
        "stats": stats,
        "upstream": upstream,
    }
    return _backward(task, **given, **_arguments(task, writes=True))["gradient"]


def of_chunk(task: Readout, upstream: torch.Tensor | None, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the statistics twice. Given `upstream`, it writes the gradient to `out`, perhaps in place."""
    writes = upstream is not None
    made = _forward(task, gradient=out if writes else None, upstream=upstream, **_arguments(task, writes))
    return made["stats"], made["stats"]


def of_block(task: Readout, stats: torch.Tensor, upstream: torch.Tensor, out: torch.Tensor) -> None:
    """Writes the gradient of some classes' logits to `out`, which may be those, given the whole rows' statistics."""
    given = {"gradient": out, "addend": None, "stats": stats, "upstream": upstream}
    _backward(replace(task, sums=False), **given, **_arguments(task, writes=True))
