"""Decides how a query runs, from sizes and dtypes alone: which readers share a pass, and the tiles of that pass."""
