"""The limits that depend on the device, and those of the kernels with the softmax inside the GEMM."""

from typing import NamedTuple

import torch

# A tile's row takes a multiple of this many elements, so that each starts at a cache line whatever V is.
TILE_CLASSES = 128
TILE_GROUPS = 4  # of a tile's classes, each of which offers its likeliest to be exact beside a tail in 8 bits
PICK_SLOTS = 8  # the classes of a row that are exact, with its label
SAMPLED_CLASSES = 2048  # whose logits give that tail its scale
# The numbers that a row keeps for the backward pass. A tail adds its reference, and each slot's class and value.
HEAD_ROW_STATS = 6
FP8_ROW_STATS = HEAD_ROW_STATS + 1 + 2 * PICK_SLOTS
# A GEMM with a matrix of so many columns sums the bias's gradient. torch's column sum takes memory of its own.
BIAS_COLUMNS = 8
LARGEST_CHUNK = 2**30  # logits, without a budget
MASK_WORDS = TILE_CLASSES // 32  # hold a bit for each of a tile's classes, which says that its logit is replaced
LARGEST_CAP = 128.0  # the kernels' tanh errs by about 2^-23 of the cap, however small the logit
MOST_SMOOTHING = 0.2  # beyond it, the target cancels so much of a flat softmax that the rounding of the tile shows
# One kernel gives both gradients of an adapter. Each program takes this many classes, and leaves a part of a sum. Above
# this rank, writing and reading the parts takes longer than a second read of the tile.
ADAPTER_CLASSES, HIGHEST_RANK_IN_ONE_READ = 256, 32


class Hardware(NamedTuple):
    is_cpu: bool
    has_kernels: bool
    chunk_rows: int  # each chunk reads and writes the whole weight gradient, which is cheap beside so many rows
    fewest_chunk_rows: int  # with fewer, that costs more than computing the logits a second time
    chunk_stretch: float = 1.5  # chunks may be so much longer where that spares a sum in fp32
    least_work_for_sync: int = 2**35  # see `HeadShape.work`; a head of this size takes an H100 about 0.35 ms
    fewest_deferred_logits: int = 0  # with fewer, eager is quicker than the stand-in of `defer_logits`
    widest_in_gemm: int = -1  # the largest hidden size at which the softmax inside the GEMM is the quicker
    fewest_smoothed_in_gemm: int = 2**27  # logits; with fewer, smoothing's further launches cost more than the pass
    # With fewer rows or classes in a tile, the passes around the 8-bit GEMMs cost what those gain. None: it has none.
    fewest_in_fp8: int | None = None
    least_fp8_work: int = 2**38  # multiplications of one GEMM; with fewer, the step waits for the further launches
    largest_fp8_peak: float = 1.3  # without a budget, over that of the default precision
    narrowest_fp8: int = 256  # the hidden size below which storing the tail costs more than its GEMMs gain


CPU = Hardware(is_cpu=True, has_kernels=False, chunk_rows=512, fewest_chunk_rows=1)
GPU = Hardware(is_cpu=False, has_kernels=True, chunk_rows=4096, fewest_chunk_rows=512, fewest_deferred_logits=10**8)
# A GPU is listed only once the tests and the soak have passed on it, and its limits have been measured.
BY_CAPABILITY = {(9, 0): GPU._replace(widest_in_gemm=2048, fewest_in_fp8=2048)}


class _Devices(dict[torch.device, Hardware]):
    def __missing__(self, device: torch.device) -> Hardware:
        found = BY_CAPABILITY.get(torch.cuda.get_device_capability(device), GPU) if device.type == "cuda" else CPU
        return self.setdefault(device, found)


HARDWARE = _Devices()
