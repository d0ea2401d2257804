"""`defer_logits` in a fine-tuning loop."""

import pytest

from benchmarks import fine_tuning, processes

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def workers():
    """Returns the connections, and torch.compile's first steps, which run all at once."""
    jobs = {
        (each.name, name): (fine_tuning.serve, each, name, "plain")
        for each in fine_tuning.LOOPS
        for name in each.contenders
    }
    with processes.started(jobs) as connections:
        compiling = {key: each for key, each in connections.items() if key[1] == "torch.compile"}
        for each in compiling.values():
            each.send(True)
        yield connections, {key: each.recv() for key, each in compiling.items()}


@pytest.mark.parametrize("loop", fine_tuning.LOOPS, ids=lambda loop: loop.name)
def test_loop(benchmark, workers, loop):
    connections, compiled = workers
    chosen, benchmark.group = {name: connections[loop.name, name] for name in loop.contenders}, loop.name
    figures = {name: compiled.get((loop.name, name)) or fine_tuning.asked(each) for name, each in chosen.items()}
    fine_tuning.in_turns(benchmark, chosen, figures)
    assert figures["defer_logits"]["later_compilations"] == 0
    for name in set(figures) - {"no head"}:
        assert figures[name]["loss"] == pytest.approx(figures["eager"]["loss"], abs=0.25)
