"""Lets the cross-entropy kernels also compute a weighted sum of their logits, `(x * u).sum(...)`, in the same read."""

from dataclasses import dataclass

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends.primitives import sum_over
from thunder_lossfuse._core.tensors import are_static, cast, torch_dtype
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._patterns.steps import is_detached
from thunder_lossfuse._rules.cross_entropy import cross_entropy, cross_entropy_and_products
from thunder_lossfuse._sites import walk
from thunder_lossfuse._tasks import Dims, compute_dtype, row_shape


@dataclass(frozen=True)
class WeightedSum:
    loss: BoundSymbol
    product: BoundSymbol
    total: BoundSymbol
    partner: TensorProxy
    dims: Dims  # that are summed
    position: int  # where one operation can stand for both

    def trace(self) -> tuple[TensorProxy, TensorProxy]:
        """The loss and the sum."""
        scores, *others, options = self.loss.args
        loss, products = cross_entropy_and_products(scores, *others, self.partner, options)
        row_dims = row_shape(range(scores.ndim), (options.dim,))
        summed = sum_over(products, tuple(place for place, dim in enumerate(row_dims) if dim in self.dims))
        return loss, clang.reshape(cast(summed, self.total.output.dtype), self.total.output.shape)


def find_weighted_sum(loss: BoundSymbol, flow: Dataflow) -> WeightedSum | None:
    if loss.sym is not cross_entropy:
        return None
    return next(filter(None, (_match(loss, reader, flow) for reader in flow.readers(loss.args[0]))), None)


def _is_plain_arithmetic(partner: TensorProxy, product: TensorProxy, total: TensorProxy, loss: torch.dtype) -> bool:
    """Whether the loss's precision is the sum's too, and no cast before the sum is meant to round."""
    if not all(dtypes.is_float_dtype(each.dtype) and each.dtype.bytes > 1 for each in (partner, total)):
        return False
    return total.dtype.bytes >= product.dtype.bytes and compute_dtype(torch_dtype(total)) == compute_dtype(loss)


def _match(loss: BoundSymbol, product: BoundSymbol, flow: Dataflow) -> WeightedSum | None:
    scores, options = loss.args[0], loss.args[-1]
    factors = tensor_inputs(product)
    if product.sym is not ltorch.mul or len(factors) != 2 or not flow.has_one_reader(product.output):
        return None
    partner = factors[1] if factors[0].name == scores.name else factors[0]
    (total,) = flow.readers(product.output)
    sums = [inner for inner in walk(total) if inner.sym is prims.sum]
    if total.sym is not ltorch.sum or len(sums) != 1 or not are_static(*scores.shape, *partner.shape, *sums[0].args[1]):
        return None
    if options.dim not in sums[0].args[1] or product.output.shape != scores.shape:
        return None
    if type(partner) is not TensorProxy or partner.device != scores.device:
        return None
    if not _is_plain_arithmetic(partner, product.output, total.output, options.dtype):
        return None

    inputs, outputs = [*tensor_inputs(loss), partner], [loss.output, total.output]
    if any(map(is_detached, [product.output, *outputs])):
        return None
    position = next((place for place in map(flow.position, outputs) if flow.fits_at(place, inputs, outputs)), None)
    return None if position is None else WeightedSum(loss, product, total, partner, tuple(sums[0].args[1]), position)
