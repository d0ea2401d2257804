"""One step of a workload: its correctness, time and peak memory."""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import torch._inductor.utils
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import thunder_lossfuse

Tensors = tuple[torch.Tensor, ...]
Function = Callable[..., Any]

_TURNS = 7
_TURN_SECONDS = 0.02  # so that short steps, whose times vary most, are taken more often


def _as_tuple(results: torch.Tensor | Tensors) -> Tensors:
    return results if isinstance(results, tuple) else (results,)


class Step:
    """Forward and backward of `function`, on inputs that `restore` resets, since Liger overwrites its logits.

    If `function` has several results, the first is differentiated and the others are only logged.
    """

    def __init__(
        self, function: Function, inputs: Tensors, upstreams: Sequence[torch.Tensor | None], copies: bool = True
    ) -> None:
        self._function, self._upstreams, self._pristine = function, itertools.cycle(upstreams), inputs[0].detach()
        first = self._pristine.clone().requires_grad_(inputs[0].requires_grad) if copies else inputs[0]
        self._inputs = (first, *inputs[1:])
        self._trainable = [tensor for tensor in self._inputs if tensor.requires_grad]

    def restore(self) -> None:
        self._inputs[0].data.copy_(self._pristine)
        torch.cuda.synchronize()

    def enqueue(self) -> Tensors:
        result, *logged = _as_tuple(self._function(*self._inputs))
        gradients = torch.autograd.grad(result, self._trainable, next(self._upstreams)) if self._trainable else ()
        return result.detach(), *logged, *gradients

    def __call__(self) -> Tensors:
        results = self.enqueue()
        torch.cuda.synchronize()
        return results


def reference(function: Function, inputs: Tensors) -> tuple[Tensors, torch.Tensor | None]:
    """Eager's result and gradients, and the upstream gradient that they belong to."""
    with torch.no_grad():
        result, *_ = _as_tuple(function(*inputs))
    # Random where the result has rows, because rows of ones make softmax's gradient vanish.
    upstream = (
        (torch.randn_like(result) if result.ndim else torch.ones_like(result)) if inputs[0].requires_grad else None
    )
    return Step(function, inputs, [upstream])(), upstream


def agrees(actual: Tensors, expected: Tensors) -> bool:
    """Element by element: in a norm, the label's gradient would hide a fault in all the other classes."""
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape:
            return False
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        # In bf16, a few roundings of the value, or of a typical term where terms cancel.
        tolerance = 0.03 if theirs.dtype == torch.bfloat16 else 1e-3
        sample = theirs[: 2**24].float().abs()
        typical = sample[sample > 0].median()
        for part, expected_part in zip(ours.split(2**26), theirs.split(2**26), strict=True):
            if not torch.allclose(part.float(), expected_part.float(), rtol=tolerance, atol=4 * tolerance * typical):
                return False
    return True


def relative_errors(results: Tensors, exact: Tensors) -> list[float]:
    """In the Euclidean norm."""
    return [((ours.float() - right).norm() / right.norm()).item() for ours, right in zip(results, exact, strict=True)]


def gpu_milliseconds(step: Callable[[], object], setup: Callable[[], None] = lambda: None, repeats: int = 3) -> float:
    """The median, over steps, of the summed durations of a step's kernels and copies."""
    times = []
    for _ in range(repeats):
        setup()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
        on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
        times.append(sum(event.device_time_total for event in on_gpu if not event.is_user_annotation) / 1000)
    if not min(times):
        raise RuntimeError("The profiler recorded no GPU activity")
    return statistics.median(times)


def copy_milliseconds(tensor: torch.Tensor) -> float:
    destination = torch.empty_like(tensor)
    step = Step(destination.copy_, (tensor.detach(),), [None])
    return gpu_milliseconds(step, step.restore)


def compiled(contenders: Mapping[str, Function], step: Callable[[Function], Step]) -> dict[str, Function]:
    """Takes each contender's first step, while other processes use the GPU. Returns those that have not raised.

    Inductor then forgets its kernels but for their binaries, so that it tunes them once it has the GPU to itself.
    """
    torch._inductor.config.autotune_local_cache = False
    working = {}
    for name, function in contenders.items():
        try:
            if name != "eager":
                step(function)()
        except torch.OutOfMemoryError:  # it compiles later
            pass
        except Exception as error:
            if is_ours(name):
                raise
            print(f"{name} raises {error!r:.200}")
            continue
        working[name] = function
        torch.cuda.empty_cache()
    torch.compiler.reset()
    torch._inductor.utils.clear_caches()
    return working


def is_ours(contender: str) -> bool:
    return contender.startswith(("lossfuse", "functional", "patch_trl", "deferred"))


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def wall_in_turns(steps: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median wall times in ms. A GPU's clock follows its recent load, so the steps take turns in a changing order."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(_TURNS):
        for name in random.Random(turn).sample(list(steps), len(steps)):
            steps[name]()  # after other work the host's caches are cold, which a training loop's are not
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                times[name].append(1000 * seconds(steps[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def times_in_turns(steps: Mapping[str, Step]) -> dict[str, dict[str, float]]:
    """Median wall and GPU times. The profiler slows the steps after it, so it comes last."""
    wall = wall_in_turns(steps)
    return {
        name: {"wall_ms": wall[name], "gpu_ms": gpu_milliseconds(step, step.restore)} for name, step in steps.items()
    }


def python_calls(step: Callable[[], object]) -> int:
    """Inside the package. A generator counts each time that it resumes."""
    package, files = str(Path(thunder_lossfuse.__file__).parent), []
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        try:
            step()
        finally:
            sys.setprofile(None)
    return sum(file.startswith(package) for file in files)


def peak_mebibytes(step: Step) -> float:
    """Above the inputs, and including the results and gradients."""
    step.restore()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
