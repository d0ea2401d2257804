"""Each loss once: its options as per-row arithmetic around the back end, forward and backward."""
