"""Chooses where a task runs, and puts the kernels, the chunks and eager calls into a trace."""
