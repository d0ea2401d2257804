"""Each of the three rewrites shows in the final traces of a cross-entropy."""

from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core import prims

from tests.support.helpers import backward_prims, check, leaf
from thunder_lossfuse._thunder.traces.sites import walk

ROWS, CLASSES = 6, 40


@pytest.fixture(params=[{}, {"label_smoothing": 0.1}, {"reduction": "none"}], ids=str)
def compiled(request, decomposition_device):
    labels = torch.tensor([3, -100, 39, 0, 7, 7])
    return check(partial(F.cross_entropy, **request.param), leaf(ROWS, CLASSES), labels, uses="cross_entropy")


def test_the_label_is_gathered_from_the_logits_themselves(compiled):
    forward = thunder.last_traces(compiled)[-1]
    operations = [inner for bsym in forward.bound_symbols for inner in walk(bsym)]
    assert {each.args[0].name for each in operations if each.sym is prims.take_along_axis} == {forward.args[0].name}


def test_a_comparison_stands_for_the_scatter(compiled):
    symbols = {each.sym for each in backward_prims(compiled)}
    assert {prims.iota, prims.where} <= symbols and not any("scatter" in each.name for each in symbols)


def test_the_backward_pass_sums_no_row(compiled):
    reductions = [each for each in backward_prims(compiled) if prims.OpTags.REDUCTION_OP in (each.sym.tags or ())]
    assert [each for each in reductions if each.args[0].numel == ROWS * CLASSES] == []
