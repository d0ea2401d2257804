"""Requests share queries and lanes, and the predictor guesses the next step's."""

from types import SimpleNamespace

import pytest
import torch

from thunder_lossfuse._core.query import MOST_STATISTICS, RESCALED_STUDENT, STUDENT, TEACHER, Scaling
from thunder_lossfuse._planner.packing import Column, Request, Side, lanes, pack
from thunder_lossfuse._planner.predictor import Forecast, Predictor


def in_rows(bits):
    return Column(SimpleNamespace(bits=bits))


def request(name, *sides, **fields):
    sides = sides or (Side(),)
    return Request(name, torch.float32, sides, **{"trains": (True,) * len(sides)} | fields)


def test_readers_of_the_same_logits_share_a_query():
    requests = request("log_prob", label=in_rows(None)), request("logsumexp"), request("argmax", trains=(False,))
    (group,) = pack(requests)
    found = [(statistic.name, statistic.label, statistic.weight) for statistic in group.query.statistics]
    assert found == [("log_prob", 0, 0), ("logsumexp", None, 1), ("argmax", None, None)]
    assert [*map(group.places.get, requests)] == [0, 1, 2] and group.reason is None


def test_a_loop_over_rows_has_one_statistic():
    (group,) = pack([request("log_prob", label=in_rows(1 << row)) for row in range(40)])
    assert len(group.query.statistics) == 1 and [*map(len, group.labels)] == [40]


@pytest.mark.parametrize(("rows", "sizes"), [([1, 2, 3, 4], [3, 1]), ([1, None, 2], [2, 1]), ([None, None], [1, 1])])
def test_columns_with_a_row_in_common_take_different_lanes(rows, sizes):
    assert [*map(len, lanes([*map(in_rows, rows)]))] == sizes


def test_a_query_has_two_temperatures_and_one_teacher():
    teacher, warm, hot = Side(teacher="first"), Side(Scaling(0.5)), Side(Scaling(0.25))
    fitting = [request("logsumexp"), request("divergence", teacher, warm, trains=(False, True))]
    (group,) = pack(fitting)
    assert [(own.p, own.q) for own in group.query.statistics] == [(STUDENT, None), (TEACHER, RESCALED_STUDENT)]
    assert group.teacher == "first" and group.query.scalings[RESCALED_STUDENT] == warm.scaling
    for other in (request("logsumexp", hot), request("divergence", Side(teacher="second"), warm)):
        _, second = pack([*fitting, other])
        assert [*second.places] == [other] and "more than two temperatures" in second.reason


def test_too_many_readers_of_a_row_take_a_second_query():
    groups = pack([request("logit", label=in_rows(None)) for _ in range(MOST_STATISTICS + 1)])
    assert [len(group.query.statistics) for group in groups] == [MOST_STATISTICS, 1] and "readers" in groups[1].reason


def test_the_next_call_asks_early_for_what_came_late():
    predictor, first = Predictor(), [request("log_prob", label=in_rows(None))]
    Forecast(predictor, trains=True, may_prepare=True).note_later([request("logsumexp")])
    for expected in (["logsumexp"], []):  # no reader asks for it in the second call
        ahead = Forecast(predictor, trains=True, may_prepare=True).ahead(first, False, False, vocab_size=43)
        assert [own.name for own in ahead] == expected


def test_the_predictor_backs_off_after_a_wrong_guess():
    def step(*grad_output):
        expected = predictor.expected_shares
        return bool(expected), predictor.observe({"loss": torch.tensor(grad_output)}, expected)

    predictor = Predictor()
    assert [step(2.0, 2.0), step(3.0, 3.0), step(1.0, 2.0)] == [(False, None), (True, 3.0), (True, None)]
    assert [step(1.0, 1.0) for _ in range(3)] == [(False, None), (False, None), (True, 1.0)]
