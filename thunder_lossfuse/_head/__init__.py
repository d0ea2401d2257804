"""Runs a query on a linear layer's logits a tile at a time, so that they are never whole.

passes      forward and backward: who prepares the gradients, and the loss's reduction
rows        which rows take part
driver      for each tile (n rows, v classes):  grad_logits (n, v) = backend.tile(rows, classes)
                grad_weight (v, H) += grad_logitsᵀ @ hidden (n, H)
                grad_hidden (n, H) += grad_logits @ weight (v, H)
after_gemm  the back ends that make a tile's logits, and then pass over them in torch or in Triton
in_gemm     the back end whose GEMM takes the exponentials itself
fp8         the same, with the softmax's tail in 8 bits for the gradient GEMMs
shards      where the classes are split: each rank's part of a tile, and the merge of their statistics
ranks       the collectives for that
"""
