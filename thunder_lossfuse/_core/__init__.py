"""The formulas and their options, for real and traced tensors alike."""
