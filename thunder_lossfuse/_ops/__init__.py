"""The losses as differentiable torch operations: `torch.library` operators, and a shortcut past them for eager."""
