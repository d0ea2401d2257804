"""One table that says what an operation makes of logits. A front end feeds it a program's operations in order."""

from thunder_lossfuse._recognition import layers, mixtures, readers, steps, terms  # noqa: F401  # each adds its rules
