"""Mends what Thunder gets wrong around a loss: writes in place, shared memory, and strides."""
