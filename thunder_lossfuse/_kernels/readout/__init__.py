"""Several readers of the same logits in one pass."""

from thunder_lossfuse._kernels.readout.passes import backward, forward, of_block, of_chunk

__all__ = ["backward", "forward", "of_block", "of_chunk"]
