"""Runs functions in several real processes, which talk through gloo on the loopback interface."""

import math
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._inductor
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.profiler import ProfilerActivity, profile

from tests.support import interpreter, quicker
from tests.support.heads import tune

# Importing these takes most of a rank's time.
mp.set_forkserver_preload(
    ["thunder_lossfuse._thunder.executor", "torch.distributed.fsdp", "transformers.models.qwen2.modeling_qwen2"]
)


def run(functions, count, device="cpu", backend="gloo"):
    """Calls each `function(mesh)` on `count` ranks, which draw the same random numbers. On "cuda" they share a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = functions, count, device, backend, Path(folder, "store").as_uri()
        mp.start_processes(_rank, arguments, count, start_method="spawn" if device == "cuda" else "forkserver")


def _rank(rank, functions, count, device, backend, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_RANK="0" if device == "cuda" else str(rank))
    torch.set_num_threads(1)
    quicker.adjust()
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
        tune(pytest.MonkeyPatch(), fewest_deferred_logits=0)
    else:
        interpreter.adjust()
    if device == "cpu":  # building Inductor's C++ would take most of the time
        torch._inductor.compile = _uncompiled
    elif backend == "gloo":
        torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", "cuda", _gathered_on_the_cpu)
    dist.init_process_group(backend, store, timedelta(minutes=2), count, rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)  # `init_device_mesh` would turn to NCCL
    for function in functions:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device(device):
            quicker.with_a_deep_stack(function)(mesh)
    dist.barrier()
    dist.destroy_process_group()


def _uncompiled(graph_module, args, **options):
    if any(isinstance(each, DTensor) and each.requires_grad for each in args):
        raise RuntimeError("Inductor may fail to differentiate DTensors")
    return graph_module


def _gathered_on_the_cpu(tensor, *group):
    """Gloo's form of this collective takes no CUDA tensors."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor.cpu(), *group)).to(tensor.device)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def replicated(tensor, mesh):
    return DTensor.from_local(tensor, mesh, run_check=False)


def split(tensor, mesh):
    """Over its first dimension. Its gradient comes back whole."""
    return None if tensor is None else replicated(tensor, mesh).redistribute(placements=[Shard(0)])


def collectives(run):
    """Returns the name of each one, and the bytes that this rank gives it."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = {"double": 8, "long int": 8, "float": 4, "c10::BFloat16": 2}
    return [
        (event.name().partition(":")[2], math.prod(event.shapes()[0]) * sizes[event.dtypes()[0]])
        for event in events
        if event.name().startswith(("gloo:", "nccl:"))
    ]
