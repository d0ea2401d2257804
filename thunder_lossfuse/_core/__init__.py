"""Each option once: from a loss's options to its task, on real and traced tensors alike. Nothing here knows Thunder."""
