"""Both gradients of an adapter from one read of a chunk. Each of cuBLAS's two thin GEMMs would read all of it."""

import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels.launch import Tiles, kernel
from thunder_lossfuse._planner.hardware import ADAPTER_CLASSES

_TILE_ROWS, _NARROWEST_DOT = 64, 16


@kernel(aligned=("grad_hidden", "grad_weight"), num_warps=4, num_stages=2)
def adapter_gradients(
    chunk: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    grad_hidden: tl.tensor,
    grad_weight: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    accumulate: tl.int32,
    rank: tl.constexpr,
) -> None:
    """A program takes some classes of all rows, so it leaves a part of the hidden states' gradient."""
    tile_rows: tl.constexpr = chunk.block_shape[0]
    tile_classes: tl.constexpr = chunk.block_shape[1]
    tile_rank: tl.constexpr = weight.block_shape[1]
    class_start, column = tl.program_id(0) * tile_classes, tl.arange(0, tile_rank)[None, :]
    own_weight = weight.load([class_start, 0])
    total = tl.zeros((tile_classes, tile_rank), tl.float32)
    grad_hidden += tl.program_id(0).to(tl.int64) * rows * rank
    for row_start in range(0, rows, tile_rows):
        tile, row = chunk.load([row_start, class_start]), row_start + tl.arange(0, tile_rows)[:, None]
        total = tl.dot(tile.T, hidden.load([row_start, 0]), total)
        tl.store(grad_hidden + row * rank + column, tl.dot(tile, own_weight), (row < rows) & (column < rank))
    own_class = class_start + tl.arange(0, tile_classes)[:, None]
    target, exists = grad_weight + own_class.to(tl.int64) * rank + column, (own_class < classes) & (column < rank)
    tl.store(target, total + tl.where(accumulate != 0, tl.load(target, exists), 0.0), exists)


def both_grads(chunk: Tensor, scaled_hidden: Tensor, weight: Tensor, grad_weight: Tensor, accumulate: bool) -> Tensor:
    """Writes or adds chunkᵀ·scaled_hidden to `grad_weight`, and returns chunk·weight. Both are in fp32."""
    (rows, classes), rank = chunk.shape, weight.shape[1]
    columns, programs = max(triton.next_power_of_2(rank), _NARROWEST_DOT), -(-classes // ADAPTER_CLASSES)
    named = {
        "chunk": Tiles(chunk, _TILE_ROWS, ADAPTER_CLASSES),
        "hidden": Tiles(scaled_hidden, _TILE_ROWS, columns),
        "weight": Tiles(weight, ADAPTER_CLASSES, columns),
        "grad_hidden": (parts := grad_weight.new_empty(programs, rows, rank)),
    }
    sizes = {"rows": rows, "classes": classes, "accumulate": int(accumulate), "rank": rank}
    adapter_gradients(programs, chunk.get_device(), named | sizes | {"grad_weight": grad_weight})
    return parts.sum(0)
