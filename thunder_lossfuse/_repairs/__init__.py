"""Mends what Thunder gets wrong around a loss: writes in place, shared memory, broadcast scalars, and strides."""
