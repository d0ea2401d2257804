"""Lets the cross-entropy kernels also compute `(logits * multiplier).sum(...)`, in the same read."""

from dataclasses import replace
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._core.tasks import compute_dtype, row_shape
from thunder_lossfuse._core.tensors import are_static, cast, is_detached, reshape, sum_over, torch_dtype
from thunder_lossfuse._thunder.operators.losses import cross_entropy_and_products, takes_kernels
from thunder_lossfuse._thunder.traces.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._thunder.traces.edits import in_place_of, recorded
from thunder_lossfuse._thunder.traces.sites import site_of, walk


def merge_weighted_sum(loss: BoundSymbol, neighbours: list[BoundSymbol], flow: Dataflow, scratch: TraceCtx) -> None:
    """Puts one operation in the place of the loss and of such a sum, if there is one and the kernels would take it."""
    logits, *others, options = loss.args
    found = next(filter(None, (_match(loss, product, flow) for product in flow.consumers(logits))), None)
    if found is None:
        return
    product, total, multiplier, dims, position = found
    if not takes_kernels(logits, replace(options, stands_alone=all(each is product for each in neighbours))):
        return
    with recorded(scratch, in_prims=True) as traced:
        result, sums = cross_entropy_and_products(logits, *others, multiplier, options)
        row_dims = row_shape(range(logits.ndim), options.dims)
        sums = sum_over(sums, tuple(place for place, dim in enumerate(row_dims) if dim in dims))
        sums = reshape(cast(sums, total.output.dtype), total.output.shape)
    for replaced in (loss, total, product):
        flow.replace(flow.position(replaced.output), [])
    flow.replace(position, in_place_of(loss, traced, [(result, loss.output), (sums, total.output)]))
    site_of(loss).fused.append("weighted sum")


def _is_plain_arithmetic(multiplier: TensorProxy, product: TensorProxy, total: TensorProxy, loss: torch.dtype) -> bool:
    """Whether the loss's precision is the sum's too, and no cast before the sum is meant to round."""
    if not all(dtypes.is_float_dtype(each.dtype) and each.dtype.bytes > 1 for each in (multiplier, total)):
        return False
    return total.dtype.bytes >= product.dtype.bytes and compute_dtype(torch_dtype(total)) == compute_dtype(loss)


def _match(loss: BoundSymbol, product: BoundSymbol, flow: Dataflow) -> tuple[Any, ...] | None:
    """Returns the product, its sum, the multiplier, the summed dimensions, and a position where all operands exist."""
    logits, options = loss.args[0], loss.args[-1]
    factors = tensor_inputs(product)
    if product.sym is not ltorch.mul or len(factors) != 2 or not flow.has_one_consumer(product.output):
        return None
    multiplier = factors[1] if factors[0].name == logits.name else factors[0]
    (total,) = flow.consumers(product.output)
    sums = [inner for inner in walk(total) if inner.sym is prims.sum]
    dims = tuple(sums[0].args[1]) if total.sym is ltorch.sum and len(sums) == 1 else ()
    if not are_static(*logits.shape, *multiplier.shape, *dims):
        return None
    if options.dim not in dims or product.output.shape != logits.shape:
        return None
    if type(multiplier) is not TensorProxy or multiplier.device != logits.device:
        return None
    if not _is_plain_arithmetic(multiplier, product.output, total.output, options.dtype):
        return None

    inputs, outputs = [*tensor_inputs(loss), multiplier], [loss.output, total.output]
    if any(map(is_detached, [product.output, *outputs])):
        return None
    position = next((place for place in map(flow.position, outputs) if flow.fits_at(place, inputs, outputs)), None)
    return None if position is None else (product, total, multiplier, dims, position)
