"""Fine-tuning under Fabric and DeepSpeed, and one rank's part of a split head."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks import engines, fine_tuning, heads, measure, processes
from thunder_lossfuse import explain, functional

pytestmark = pytest.mark.gpu


def test_under_each_engine(benchmark):
    jobs = {
        f"{engine}, {name}": (fine_tuning.serve, fine_tuning.LOOPS[0], name, engine)
        for engine in engines.ENGINES
        for name in ("eager", "defer_logits", "no head")
    }
    with processes.started(jobs) as connections:
        figures, benchmark.group = {name: fine_tuning.asked(each) for name, each in connections.items()}, "engines"
        fine_tuning.in_turns(benchmark, connections, figures)
    for engine in engines.ENGINES:
        assert figures[f"{engine}, defer_logits"]["loss"] == pytest.approx(
            figures[f"{engine}, eager"]["loss"], abs=0.25
        )


def _gathered(mesh, hidden, weight, labels):
    """As under transformers' tensor parallelism."""
    operands = (
        DTensor.from_local(hidden, mesh, run_check=False),
        DTensor.from_local(weight, mesh, [Shard(0)], run_check=False),
    )
    return F.cross_entropy(functional.deferred_linear(*operands).full_tensor().float(), labels)


def test_half_of_a_head(benchmark):
    engines.start_one_rank()
    head, mesh = heads.Head("", 16384, 896, 151936 // 2), DeviceMesh.from_group(dist.group.WORLD, "cuda")
    functions = {
        "not split": functional.linear_cross_entropy,
        "split": partial(functional.linear_cross_entropy, process_group=dist.group.WORLD),
        "split, deferred": partial(_gathered, mesh),
    }
    inputs = head.inputs()
    steps = {name: measure.Step(function, inputs, [None]) for name, function in functions.items()}
    expected = [result.float() for result in measure.Step(heads.loss, inputs, [None])()]
    for name, step in steps.items():
        assert max(measure.relative_errors(step(), expected)) < 0.02, name
    torch.cuda.empty_cache()
    steps = {"GEMMs": measure.Step(*head.bare_gemms(inputs), [None])} | steps
    benchmark.group = "split"
    times = benchmark.pedantic(measure.wall_in_turns, (steps, 0.1))
    benchmark.extra_info["contenders"] = {name: {"wall_ms": time} for name, time in times.items()}
    dist.destroy_process_group()
    assert "whole" not in explain(functional.deferred_linear)
