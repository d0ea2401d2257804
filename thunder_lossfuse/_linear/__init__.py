"""The tasks whose scores are a projection, on real tensors, a chunk at a time. Nothing here knows Thunder."""
