"""The settings of each operator: its last argument in a trace. Dimensions are never negative."""

from dataclasses import dataclass

from thunder.core import dtypes


@dataclass(frozen=True)
class SoftmaxOptions:
    dims: tuple[int, ...]
    dtype: dtypes.dtype  # of the result


@dataclass(frozen=True)
class ClassOptions:
    dim: int
    dtype: dtypes.dtype  # of the result
    reduction: str
    ignore_index: int
    smoothing: float
    # A gather needs the scores in memory. Without it, a masked row sum finds the score at the label.
    gathers: bool = True


@dataclass(frozen=True)
class DivergenceOptions:
    dtype: dtypes.dtype  # of the result
    reduction: str
    log_target: bool
    # Set when an operand holds logits, whose softmax along `dims` the operator takes itself.
    input_is_logits: bool = False
    target_is_logits: bool = False
    dims: tuple[int, ...] = ()
