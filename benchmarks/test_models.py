"""A whole training step of unedited Hugging Face models, and what a new sequence length costs."""

import statistics

import pytest

from benchmarks import models, processes

pytestmark = pytest.mark.gpu

TURNS = 5


@pytest.fixture(scope="module")
def workers():
    """By group and contender: the connection, and the first message. It waits until the last one has compiled."""
    jobs = {(spec.name, name): (models.serve_steps, spec, name) for spec in models.MODELS for name in models.CONTENDERS}
    jobs |= {("lengths", way): (models.serve_lengths, way) for way in models.LENGTH_OPTIONS}
    with processes.started(jobs) as connections:
        yield {key: (connection, _first_message(connection)) for key, connection in connections.items()}


def _first_message(connection):
    try:
        return connection.recv()
    except EOFError:  # only the tests that need this process fail
        return None


def _measured(benchmark, workers, group):
    chosen = {name: worker for (its_group, name), worker in workers.items() if its_group == group}
    assert [name for name, (_, first) in chosen.items() if first is None] == [], "these failed"
    turns = {name: [] for name in chosen}

    def take_turns():
        for name, (connection, _) in chosen.items():
            connection.send(True)
            turns[name].append(connection.recv())

    benchmark.group = group
    benchmark.pedantic(take_turns, rounds=TURNS)
    benchmark.extra_info["contenders"] = figures = {
        name: first | {field: statistics.median(turn[field] for turn in turns[name]) for field in turns[name][0]}
        for name, (_, first) in chosen.items()
    }
    return figures


@pytest.mark.parametrize("spec", models.MODELS, ids=lambda spec: spec.name)
def test_step(benchmark, workers, spec):
    figures = _measured(benchmark, workers, spec.name)
    assert figures["loss_only"]["is_fused"] and figures["thunderfx, lossfuse_ex"]["is_fused"]
    assert figures["eager"]["margin"] > 1
    for each in figures.values():  # the dropout masks differ, and a loss in bf16 is rounded to 1/16
        assert each["margin"] == pytest.approx(figures["eager"]["margin"], abs=0.1)
        assert each["gradient_norm"] == pytest.approx(figures["eager"]["gradient_norm"], rel=0.05)


def test_new_lengths(benchmark, workers):
    assert all(each["is_fused"] for each in _measured(benchmark, workers, "lengths").values())
