"""Runs workloads or contenders in processes of their own, so that they all compile at once."""

import multiprocessing
import os
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.stored import Figures

# Up to its yield it prepares, beside all the others. After that it has the GPU to itself.
Job = Generator[None, None, Figures]


@contextmanager
def started(jobs: Mapping[Any, Sequence[Any]]) -> Iterator[dict[Hashable, Connection]]:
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


def answer(connection: Connection) -> Any:
    """Returns None if the process has ended, which has then printed why."""
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return None


def asked(connection: Connection) -> Any:
    connection.send(True)
    return answer(connection)


def one_at_a_time(job: Callable[[str], Job], names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start one for each core
    with started({name: (_serve, job, name) for name in names}) as connections:
        are_ready = {name: answer(connections[name]) for name in names}
        for name in names:
            yield name, are_ready[name] and asked(connections[name])


def _serve(job: Callable[[str], Job], name: str, parent: Connection) -> None:
    next(steps := job(name))
    torch.cuda.empty_cache()
    parent.send(True)
    parent.recv()
    try:
        next(steps)
    except StopIteration as end:
        torch.cuda.empty_cache()
        parent.send(end.value)
    parent.recv()  # to end now would take the next job's host and GPU some time
