"""What the compilation in progress can rely on."""

from collections.abc import Iterable

from thunder.core.compile_data import get_compile_data
from thunder.core.devices import Device, DeviceType
from thunder.extend import Executor

from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.traces.registry import registry


def active_executors() -> tuple[Executor, ...]:
    compile_data = get_compile_data()
    return () if compile_data is None else tuple(compile_data.executors_list)


def names_among(executors: Iterable[Executor | str]) -> list[str]:
    return [getattr(executor, "name", executor) for executor in executors]


def requested_backend(executors: Iterable[Executor | str] | None = None) -> str:
    """Returns the `backend` that the user gave the executor, in this list or else in the compilation's."""
    listed = active_executors() if executors is None else executors
    return next((getattr(executor, "backend", "auto") for executor in listed if executor == registry), "auto")


def requested_budget() -> int | None:
    return next((getattr(each, "memory_budget", None) for each in active_executors() if each == registry), None)


def earlier_executors() -> tuple[Executor, ...]:
    executors = active_executors()
    return executors[: executors.index(registry)]


def is_from_another_graph(name: str) -> bool:
    """Under thunderfx, whether the trace's input of this name is the result of differentiable work."""
    nodes = getattr(getattr(get_compile_data().fn, "graph", None), "nodes", ())
    examples = [node.meta.get("example_value") for node in nodes if node.op == "placeholder" and node.name == name]
    return not all(getattr(each, "is_leaf", True) for each in examples)


def is_gpu(device: Device) -> bool:
    return device.devicetype is DeviceType.CUDA


def nvfuser_runs_on(device: Device) -> bool:
    return is_gpu(device) and any(executor.name == NVFUSER for executor in active_executors())
