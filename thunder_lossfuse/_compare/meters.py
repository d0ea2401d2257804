"""The wall time and the peak memory of one step."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def seconds(step: Callable[[], object], gpus: Sequence[torch.device]) -> float:
    _wait_for(gpus)
    start = time.perf_counter()
    step()
    _wait_for(gpus)
    return time.perf_counter() - start


def _wait_for(gpus: Sequence[torch.device]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def peak_bytes(step: Callable[[], object], gpus: Sequence[torch.device]) -> int:
    """Above what is allocated before the step: on the fullest GPU, or without one on the CPU."""
    if not gpus:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler would report that it finds no GPU
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
        events = profiler.profiler.kineto_results.events()
        changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        return max(accumulate(change for _, change in changes), default=0)
    before = [torch.cuda.memory_allocated(gpu) for gpu in gpus]
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    step()
    return max(torch.cuda.max_memory_allocated(gpu) - held for gpu, held in zip(gpus, before, strict=True))
