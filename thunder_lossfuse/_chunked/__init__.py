"""The chunked head: runs a task on a linear layer's logits a chunk of rows at a time, so that they are never whole."""
