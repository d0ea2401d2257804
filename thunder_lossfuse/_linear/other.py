"""A readout's other scores, such as a teacher's, for some rows and classes at a time."""

from torch import Tensor

from thunder_lossfuse._linear import plan, products
from thunder_lossfuse._linear.rows import Rows
from thunder_lossfuse._tasks import Projection, Shape


class OtherScores:
    """Of a projection, each result overwrites the last. None is larger than `shape`."""

    def __init__(self, scores: Projection | Tensor | None, rows: Rows, shape: Shape, budget: int | None) -> None:
        self._scores, self._rows = scores, rows
        if isinstance(scores, Projection):
            self._buffer, self._bias_apart = scores.hidden.new_empty(shape), plan.adds_bias_apart(scores.weight, budget)

    def of(self, part: slice, classes: slice) -> Tensor | None:
        scores = self._scores
        if not isinstance(scores, Projection):
            return None if scores is None else self._rows.states(scores, part, classes)
        states, weight = self._rows.states(scores.hidden, part), scores.weight[classes]
        bias = None if scores.bias is None else scores.bias[classes]
        out = plan.part_of(self._buffer, len(states), len(weight))
        return products.logits(states, weight, bias, scores.rounding, out, self._bias_apart)
