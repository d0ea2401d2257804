"""`none`, `sum` and the means, forward and backward."""

from dataclasses import dataclass

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import cast, compute_dtype, sum_all


@dataclass(frozen=True)
class Reduction:
    sums: bool
    divisor: TensorProxy | int | None
    dtype: dtypes.dtype  # of the result

    def forward(self, losses: TensorProxy) -> TensorProxy:
        return cast(self._divided(sum_all(losses) if self.sums else losses), self.dtype)

    def backward(self, upstream: TensorProxy) -> TensorProxy:
        """The gradient of each loss; a single value if they were summed."""
        return self._divided(cast(upstream, compute_dtype(self.dtype)))

    def _divided(self, value: TensorProxy) -> TensorProxy:
        return value if self.divisor is None else value / self.divisor
