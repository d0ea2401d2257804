"""Seeded chains of edits, joins and views before a softmax give eager's values and gradients, fused or not."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import edited
from tests.support.deferred import deferred_layer
from tests.support.edited import assigned, capped, class_mask, numbers, seen
from tests.support.helpers import compiled_with_lossfuse, copy_of, values_and_gradients
from tests.support.readers import at, entropy
from thunder_lossfuse import explain

pytestmark = pytest.mark.filterwarnings("ignore:thunder_lossfuse")


def labels(z):
    return (numbers(z[..., 0].numel(), z) * 7).remainder(z.shape[-1]).view(z.shape[:-1])


def of(v, z):
    return torch.cat([v, v])[: z.shape[-1]] / 12


def margin(z, v):
    index = labels(z)[..., None]
    return z.scatter(-1, index, z.gather(-1, index).sin())


STEPS = {
    "vector": lambda z, v: z + of(v, z),
    "fixed vector": lambda z, v: z - of(v.detach(), z),
    "factors": lambda z, v: z * of(v, z),
    "number": lambda z, v: z + 2,
    "mask": lambda z, v: z.masked_fill(class_mask(z), -4.0),
    "assignment": lambda z, v: assigned(z * 1.5, (..., slice(1, 3)), -2.0),
    "seen": lambda z, v: z.scatter(-1, seen(labels(z), z), -3.0),
    "margin": margin,
    "scale": lambda z, v: z / -0.7,
    "learned scale": lambda z, v: z * (v[0] / 10),
    "row scale": lambda z, v: z / (1 + labels(z)[..., None].remainder(3)),
    "cap": lambda z, v: capped(z),
    "sigmoid": lambda z, v: 5 * z.sigmoid(),
    "transpose": lambda z, v: z.flatten(0, -2).T,
    "rows cut": lambda z, v: z[1:] if z.shape[0] > 4 else z[None],
    "classes cut": lambda z, v: z[..., 1:-1] if z.shape[-1] > 8 else z,
    "stack": lambda z, v: torch.stack([z, z + of(v, z)], dim=1),
    "cat": lambda z, v: torch.cat([z, z.detach()[:2]]),
    "heads": lambda z, v: z.unflatten(-1, (2, -1)) if z.shape[-1] in (20, 40, 42) else z,
}
READERS = {
    "mean": lambda z: F.cross_entropy(z.flatten(0, -2), labels(z).flatten(), ignore_index=0),
    "smoothed": lambda z: F.cross_entropy(z.flatten(0, -2), labels(z).flatten(), reduction="none", label_smoothing=0.2),
    "log-probability": lambda z: at(z.log_softmax(-1), labels(z)),
    "logit less logsumexp": lambda z: at(z, labels(z)) - 0.5 * z.logsumexp(-1),
    "entropy of some rows": lambda z: entropy(z[-1:]),
    "several labels": lambda z: z.softmax(-1).gather(-1, seen(labels(z), z)),
    "squares": lambda z: z.softmax(-1).square().sum(-1),
}


def drawn(seed):
    """Returns the names, and the program. Its second reader may read an earlier tensor of the chain."""
    draws = random.Random(seed)
    steps, readers = draws.choices(list(STEPS), k=draws.randint(1, 4)), draws.choices(list(READERS), k=2)
    has_bias, earlier = draws.random() < 0.5, draws.choice([None, None, 0, -2, -1])

    def program(linear, hidden, weight, bias, v):
        chain = [linear(hidden, weight, bias if has_bias else None)]
        for name in steps:
            chain.append(STEPS[name](chain[-1], v))
        first = READERS[readers[0]](chain[-1])
        return first if earlier is None else (first, READERS[readers[1]](chain[earlier]))

    return (steps, readers, has_bias, earlier), program, draws.choice([None, 6000])


def is_fused_and_right(seed, front_end):
    names, program, budget = drawn(seed)
    hidden, weight, bias, _, v = edited.inputs(dtype=torch.float64)
    args, upstreams = (hidden, weight, bias, v), []
    expected = values_and_gradients(lambda *given: program(F.linear, *given), [*map(copy_of, args)], upstreams)
    if front_end == "thunder":
        explained = ours = compiled_with_lossfuse(lambda *given: program(F.linear, *given), budget=budget)
    else:
        explained, ours = (head := deferred_layer(memory_budget=budget)), lambda *given: program(head, *given)
    actual = values_and_gradients(ours, args, upstreams)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10, msg=lambda text: f"{seed} {names}: {text}")
    return "linear" in explain(explained) and not any(word in explain(explained) for word in ("whole", "separate"))


@pytest.mark.parametrize(
    ("front_end", "start", "count"),
    [
        ("deferred", 0, 100),
        ("thunder", 0, 6),
        pytest.param("deferred", 100, 2100, marks=pytest.mark.extended),
        *(pytest.param("thunder", start, 49, marks=pytest.mark.extended) for start in range(6, 300, 49)),
    ],
)
def test_random_chains(front_end, start, count):
    fused = [is_fused_and_right(seed, front_end) for seed in range(start, start + count)]
    assert sum(fused) >= count // 2
