"""The passes that merge chains of operations into one loss. When in doubt, they leave the trace alone."""
