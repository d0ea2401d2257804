"""A head compiles once for all token counts, and its logits are whole in none of the calls."""

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.heads import flat_loss
from tests.support.helpers import (
    assert_matches_eager,
    compiled_with_lossfuse,
    extended,
    jitted_parts,
    operators,
    rewritten_operations,
)
from tests.support.readers import at, entropy, token_kl
from thunder_lossfuse import explain, functional

pytestmark = pytest.mark.filterwarnings("ignore:The 'symbolic values' cache")

# Each takes logits, labels, K more labels of each token, a temperature for each sequence, and a teacher's logits.
PROGRAMS = {
    "a shift": lambda z, y, *_: flat_loss(z[:, :-1], y[:, 1:]),
    "GRPO": lambda z, y, ids, s, t: (at((last := z[:, -3:] / s).log_softmax(-1), y[:, -3:]), entropy(last).mean()),
    "DPO": lambda z, y, *_: (at(z[:, :-1].log_softmax(-1), y[:, 1:]) * (y[:, 1:] >= 0)).sum(-1),
    "z-loss": lambda z, y, *_: flat_loss(z, y) + z.logsumexp(-1).square().mean(),
    "several labels": lambda z, y, ids, *_: z.log_softmax(-1).gather(-1, ids),
    "distillation": lambda z, y, ids, s, t: F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "Jensen-Shannon": lambda z, y, ids, s, t: readers.jensen_shannon(z, y, t).sum(-1),
}
BY_DEFAULT = [
    ("a shift", "jit"),
    ("GRPO", "jit"),
    ("several labels", "jit"),
    ("distillation", "jit"),
    ("DPO", "thunderfx"),
]


def inputs(rows, count):
    labels, *heads = readers.inputs(rows)
    return labels, torch.randint(43, (*rows, count)), torch.rand(rows[0], 1, 1) + 0.5, *heads


def assert_compiles_once(fn, via):
    compiled = compiled_with_lossfuse(
        fn, via, cache="symbolic values", **{"dynamic": True} if via == "thunderfx" else {}
    )
    for rows, count in (((2, 5), 3), ((3, 9), 4), ((4, 4), 2)):
        with torch._dynamo.config.patch(specialize_float=True):
            assert_matches_eager(compiled, fn, *inputs(rows, count), scale=1.0)
    assert [thunder.cache_misses(each) for each in jitted_parts(compiled)] == [1]
    return compiled


@pytest.mark.parametrize(
    ("name", "via"),
    [
        case if case in BY_DEFAULT else extended(*case)
        for name in PROGRAMS
        for case in ((name, "jit"), (name, "thunderfx"))
    ],
)
def test_a_program(default_device, name, via):
    def fn(labels, ids, temperatures, hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias):
        teacher = F.linear(teacher_hidden, teacher_weight, teacher_bias)
        return PROGRAMS[name](F.linear(hidden, weight, bias), labels, ids, temperatures, teacher)

    compiled = assert_compiles_once(fn, via)
    assert [each[:6] for each in operators(compiled)] == ["linear"], explain(compiled)
    assert not any(each.sym.name == "linear" for each in rewritten_operations(compiled))


def test_functional(default_device):
    def fn(labels, ids, temperatures, hidden, weight, *_):
        return functional.linear_statistics(hidden, weight, ids, entropy=True, temperature=temperatures)[:2]

    assert operators(assert_compiles_once(fn, "jit")) == ["linear_readout"]


def test_rows_that_are_the_same_only_in_the_first_call():
    def fn(labels, ids, temperatures, hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias):
        return token_kl(F.linear(hidden, weight, bias)[:, 2:4], F.linear(teacher_hidden, teacher_weight)[:, -3:-1])

    assert "otherwise than the teacher's" in explain(assert_compiles_once(fn, "jit"))
