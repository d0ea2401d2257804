"""`none`, `sum` and the means, forward and backward."""

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import held
from thunder_lossfuse._core.tensors import cast, sum_all
from thunder_lossfuse._tasks import CrossEntropy, Divergence, compute_dtype


class Reduction:
    def __init__(self, task: CrossEntropy | Divergence) -> None:
        self._sums = task.sums
        self._dtype = task.dtype
        self._divisor = task.divisor
        # A division in each thread would slow nvFuser's backward kernel.
        self._inverse = held(prims.reciprocal(task.divisor)) if isinstance(task.divisor, TensorProxy) else None

    def forward(self, losses: TensorProxy) -> TensorProxy:
        return cast(self._divided(sum_all(losses) if self._sums else losses), self._dtype)

    def backward(self, upstream: TensorProxy) -> TensorProxy:
        """The gradient of each loss; a single value if they were summed."""
        return self._divided(cast(upstream, compute_dtype(self._dtype)))

    def _divided(self, value: TensorProxy) -> TensorProxy:
        if self._inverse is not None:
            return value * self._inverse
        return value if self._divisor is None else value / self._divisor
