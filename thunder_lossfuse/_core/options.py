"""The settings of each operator: its last argument in a trace. Dimensions are never negative."""

from dataclasses import dataclass, field

import torch

from thunder_lossfuse._core.tasks import NO_ROW_SCALES, UNSCALED, Dims, Scaling, Statistic


@dataclass(frozen=True)
class _Options:
    # Set once the passes have found no neighbouring work that nvFuser would fuse with the operator.
    stands_alone: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class SoftmaxOptions(_Options):
    dims: Dims
    dtype: torch.dtype  # of the result
    scaling: Scaling = UNSCALED


@dataclass(frozen=True)
class ClassOptions(_Options):
    dim: int
    dtype: torch.dtype  # of the result
    reduction: str
    ignore_index: int
    smoothing: float
    scaling: Scaling = UNSCALED
    in_memory: bool = True  # the logits are not computed by the operations that nvFuser fuses with the loss
    labels_stand_alone: bool = False  # nvFuser has no other work on them

    @property
    def dims(self) -> Dims:
        return (self.dim,)


@dataclass(frozen=True, kw_only=True)
class HeadOptions(ClassOptions):
    operand_dtype: torch.dtype  # of the GEMM, to which wider operands are cast
    rounding: torch.dtype | None = None  # a narrower dtype that the GEMM's result passes through
    memory_budget: int | None = None


@dataclass(frozen=True)
class DivergenceOptions(_Options):
    dtype: torch.dtype  # of the result
    reduction: str
    log_target: bool
    # Set when an operand holds logits, whose softmax along `dims` the operator takes itself.
    input_scaling: Scaling | None = None
    target_scaling: Scaling | None = None
    dims: Dims = ()


@dataclass(frozen=True)
class ReadoutOptions(_Options):
    statistics: tuple[Statistic, ...]
    dtype: torch.dtype  # of the arithmetic
    scaling: Scaling = UNSCALED
    second_scaling: Scaling | None = None
    teacher_scaling: Scaling = UNSCALED
    # The dtypes of the student's and of the teacher's GEMM, where a head makes the logits.
    operand_dtypes: tuple[torch.dtype | None, torch.dtype | None] = (None, None)
    memory_budget: int | None = None
    row_scales: tuple[int | None, ...] = NO_ROW_SCALES
    widens_logits: bool = False  # of both heads
