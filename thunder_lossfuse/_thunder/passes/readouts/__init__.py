"""Merges everything that reads the same logits through statistics of their rows into one readout."""
