"""Both gradients of an adapter from one read of a chunk. Each of cuBLAS's two thin GEMMs would read all of it."""

import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels import direct
from thunder_lossfuse._kernels.head import ADAPTER_CLASSES

_TILE_ROWS, _NARROWEST_DOT = 64, 16


@triton.jit(do_not_specialize=["rows", "classes", "adds"])
def adapter_gradients(
    chunk: tl.tensor_descriptor,
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    for_states: tl.tensor,
    for_weight: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    adds: tl.int32,
    rank: tl.constexpr,
) -> None:
    """A program takes some classes of all rows, so it leaves a part of the states' gradient."""
    tile_rows: tl.constexpr = chunk.block_shape[0]
    tile_classes: tl.constexpr = chunk.block_shape[1]
    tile_rank: tl.constexpr = weight.block_shape[1]
    class_start, column = tl.program_id(0) * tile_classes, tl.arange(0, tile_rank)[None, :]
    own_weight = weight.load([class_start, 0])
    total = tl.zeros((tile_classes, tile_rank), tl.float32)
    for_states += tl.program_id(0).to(tl.int64) * rows * rank
    for row_start in range(0, rows, tile_rows):
        tile, row = chunk.load([row_start, class_start]), row_start + tl.arange(0, tile_rows)[:, None]
        total = tl.dot(tile.T, states.load([row_start, 0]), total)
        tl.store(for_states + row * rank + column, tl.dot(tile, own_weight), (row < rows) & (column < rank))
    own_class = class_start + tl.arange(0, tile_classes)[:, None]
    target, exists = for_weight + own_class.to(tl.int64) * rank + column, (own_class < classes) & (column < rank)
    tl.store(target, total + tl.where(adds != 0, tl.load(target, exists), 0.0), exists)


_launch = direct.launcher(adapter_gradients, num_warps=4, num_stages=2)


def both_gradients(chunk: Tensor, scaled_states: Tensor, weight: Tensor, for_weight: Tensor, adds: bool) -> Tensor:
    """Writes or `adds` chunkᵀ·scaled_states to `for_weight`, and returns chunk·weight. Both are in fp32."""
    (rows, classes), rank = chunk.shape, weight.shape[1]
    columns, programs = max(triton.next_power_of_2(rank), _NARROWEST_DOT), -(-classes // ADAPTER_CLASSES)
    parts = for_weight.new_empty(programs, rows, rank)
    factors = (
        direct.in_tiles(chunk, _TILE_ROWS, ADAPTER_CLASSES),
        direct.in_tiles(scaled_states, _TILE_ROWS, columns),
        direct.in_tiles(weight, ADAPTER_CLASSES, columns),
    )
    _launch(programs, chunk.get_device(), *factors, parts, for_weight, rows, classes, int(adds), rank)
    return parts.sum(0)
