"""`defer_logits` in a fine-tuning loop, and the host time that its stand-in adds."""

import random
import statistics

import pytest
import torch
import torch.nn.functional as F

from benchmarks import fine_tuning, measure, processes
from thunder_lossfuse import defer_logits, explain, functional

pytestmark = pytest.mark.gpu

TURNS = 5


def test_host_time(benchmark):
    """The head is so small that the GPU never holds the host up. The steps are those of transformers' loss."""

    def deferred(hidden, weight):
        return F.cross_entropy(head(hidden * 1).float().view(-1, len(weight)), labels.view(-1))

    def direct(hidden, weight):
        return functional.linear_cross_entropy(hidden * 1, weight, labels)

    with torch.device("cuda"):
        head, labels = torch.nn.Linear(64, 1024, bias=False, dtype=torch.bfloat16), torch.randint(1024, (2, 32))
        inputs = torch.randn(2, 32, 64, dtype=torch.bfloat16, requires_grad=True), head.weight
    defer_logits(head, head=head)
    steps = {
        name: measure.Step(each, inputs, [None]) for name, each in (("defer_logits", deferred), ("functional", direct))
    }
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0, atol=0)
    assert "linear, upcast, view" in explain(head)
    benchmark.group = "host"
    times = benchmark.pedantic(measure.host_milliseconds, (steps, 200), rounds=1)
    benchmark.extra_info["contenders"] = {name: {"host_ms": times[name]} for name in times}


def _asked(connection):
    connection.send(True)
    return connection.recv()


@pytest.fixture(scope="module")
def workers():
    """Returns the connections, and torch.compile's first steps, which run all at once."""
    jobs = {
        (each.name, name): (fine_tuning.serve, each, name) for each in fine_tuning.LOOPS for name in each.contenders
    }
    with processes.started(jobs) as connections:
        compiling = {key: each for key, each in connections.items() if key[1] == "torch.compile"}
        for each in compiling.values():
            each.send(True)
        yield connections, {key: each.recv() for key, each in compiling.items()}


@pytest.mark.parametrize("loop", fine_tuning.LOOPS, ids=lambda loop: loop.name)
def test_loop(benchmark, workers, loop):
    def take_turns():
        for name in draw.sample(list(chosen), len(chosen)):
            turns[name].append(_asked(chosen[name]))

    connections, compiled = workers
    chosen = {name: connections[loop.name, name] for name in loop.contenders}
    figures = {name: compiled.get((loop.name, name)) or _asked(each) for name, each in chosen.items()}
    turns, draw = {name: [] for name in chosen}, random.Random(0)
    benchmark.group = loop.name
    benchmark.pedantic(take_turns, rounds=TURNS)
    for name, connection in chosen.items():
        connection.send(False)
        figures[name] |= turns[name][-1] | {"wall_ms": statistics.median(each["wall_ms"] for each in turns[name])}
    report = "".join([each.pop("report") for each in figures.values()])
    benchmark.extra_info["contenders"] = figures
    assert "linear" in report and "whole" not in report and figures["defer_logits"]["later_compilations"] == 0
    assert figures["eager"]["loss"] < turns["eager"][0]["loss"] - 0.25
    for name in set(figures) - {"no head"}:
        assert figures[name]["loss"] == pytest.approx(figures["eager"]["loss"], abs=0.25)
