"""The operators that stand for losses in a trace, each with its forward and backward."""
