"""`defer_logits` in a fine-tuning loop."""

import random
import statistics

import pytest

from benchmarks import fine_tuning, processes

pytestmark = pytest.mark.gpu

TURNS = 5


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
