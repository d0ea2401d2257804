"""Rows that follow each other are read and joined without an index."""

import itertools
import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_lossfuse._deferred.vectors import summed, take
from thunder_lossfuse._planner.packing import Column
from thunder_lossfuse._recognition.rows import Reshaping, RowSet, Slicing


@st.composite
def sliced_rows(draw, shape):
    """Some views of the rows, and the numbers of those that they leave."""
    numbers, maps = torch.arange(math.prod(shape)).view(shape), []
    for flattens in draw(st.lists(st.booleans(), max_size=3)):
        before = numbers.shape
        if flattens:
            numbers = numbers.flatten()
            maps.append(Reshaping(before, numbers.shape))
        else:
            parts = [draw(st.sampled_from([*itertools.combinations(range(size + 1), 2)][::-1])) for size in before]
            numbers = numbers[tuple(slice(*each) for each in parts)]
            maps.append(Slicing(before, tuple(zip(*parts, strict=True))))
    return RowSet(shape, maps), numbers.flatten()


shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)


@settings(max_examples=200)
@given(shapes.flatmap(lambda shape: st.lists(sliced_rows(shape), min_size=1, max_size=4)))
def test_any_slices_read_and_sum_their_own_rows(readers):
    values = torch.randn(readers[0][0].total, 2)
    expected = torch.zeros_like(values)
    for rows, numbers in readers:
        assert take(rows, values).equal(values[numbers])
        expected[numbers] += values[numbers]
    torch.testing.assert_close(
        summed(RowSet(readers[0][0].shape), [Column(rows, take(rows, values)) for rows, _ in readers]), expected
    )


@pytest.mark.parametrize(
    ("turns", "needs_an_index"), [((0, 1, 2), False), ((2, 0, 1), False), ((0, 1), True), ((0, 1, 1, 2), True)]
)
def test_a_loop_over_all_rows_makes_no_index(turns, needs_an_index):
    values = torch.randn(3, 4)
    readers = [RowSet((3, 4), [Slicing((3, 4), ((turn, 0), (turn + 1, 4)))]) for turn in turns]
    with patch.object(RowSet, "numbers", autospec=True, side_effect=RowSet.numbers) as numbers:
        total = summed(RowSet((3, 4)), [Column(rows, take(rows, values.flatten())) for rows in readers])
    assert total.equal((values * torch.tensor(turns).bincount(minlength=3)[:, None]).flatten())
    assert numbers.called == needs_an_index
