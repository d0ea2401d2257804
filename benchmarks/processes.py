"""Runs each contender in a process of its own."""

import multiprocessing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any


@contextmanager
def started(jobs: Mapping[Hashable, Sequence[Any]]) -> Iterator[dict[Hashable, Connection]]:
    """A job is a function and its arguments, to which the other end of its connection is added."""
    context, connections, processes = multiprocessing.get_context("spawn"), {}, []
    for key, (serve, *args) in jobs.items():
        connections[key], child = context.Pipe()
        processes.append(context.Process(target=serve, args=(*args, child)))
        processes[-1].start()
        child.close()
    try:
        yield connections
    finally:
        for process in processes:
            process.kill()
