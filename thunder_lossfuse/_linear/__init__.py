"""Cross-entropy of a projection on real tensors, a chunk of logits at a time. Nothing here knows Thunder."""
