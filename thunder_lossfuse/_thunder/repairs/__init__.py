"""Mends the faults of Thunder and nvFuser around a loss: writes in place, strides, gradients and sizes."""
