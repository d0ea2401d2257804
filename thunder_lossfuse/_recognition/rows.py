"""What a view of the logits does to their rows. Labels go backwards through it, and each row's result forwards."""

from dataclasses import dataclass

from thunder_lossfuse._core.tasks import Bounds, Dims, Shape, Tensor
from thunder_lossfuse._core.tensors import inverse, padded, permute, reshape, sliced


@dataclass(frozen=True)
class Reshaping:
    before: Shape
    after: Shape

    def forwards(self, values: Tensor) -> Tensor:
        return reshape(values, self.after)

    def backwards(self, values: Tensor) -> Tensor:
        return reshape(values, self.before)


@dataclass(frozen=True)
class Permuting:
    order: Dims

    def forwards(self, values: Tensor) -> Tensor:
        return permute(values, self.order)

    def backwards(self, values: Tensor) -> Tensor:
        return permute(values, inverse(self.order))


@dataclass(frozen=True)
class Slicing:
    before: Shape
    bounds: Bounds

    def forwards(self, values: Tensor) -> Tensor:
        return sliced(values, self.bounds)

    def backwards(self, values: Tensor, filler: int) -> Tensor:
        return padded(values, self.before, self.bounds, filler)


RowMap = Reshaping | Permuting | Slicing
