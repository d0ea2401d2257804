"""Several statistics of the same logits in one pass."""
