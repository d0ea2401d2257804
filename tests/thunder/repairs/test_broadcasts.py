"""Arithmetic after a loss that broadcasts it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.helpers import assert_matches_eager, check, compiled_with_lossfuse, extended, leaf, operators


def test_a_loss_times_a_vector(device, via):
    def fn(x, y, factors):
        return (F.cross_entropy(x, y) * factors).sum()

    x = torch.tensor([[1.0, 2, 0], [0, -1, 3]], requires_grad=True)
    others = torch.tensor([1, 0]), torch.tensor([1.0, 3])
    (gradient,) = torch.autograd.grad(check(fn, x, *others, uses="cross_entropy", via=via)(x, *others), x)
    expected = torch.tensor([[0.4895, -0.6695, 0.1801], [-1.9068, 0.0343, 1.8725]])
    torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-4)


def test_a_fused_head_times_a_vector(chunk_device, via):
    def fn(h, w, y, factors):
        return (F.cross_entropy(F.linear(h, w), y) * factors).sum()

    check(fn, leaf(2, 2), leaf(3, 2), torch.tensor([1, 0]), leaf(2), uses="linear_cross_entropy", via=via, scale=10)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_trained_scalar_on_the_cpu_beside_a_loss_on_the_gpu(shape):
    def fn(x, y, factor):
        return F.cross_entropy(x, y, reduction="none" if shape else "mean") * factor

    x, y = torch.randn(4, 5, device="cuda", requires_grad=True), torch.randint(5, (4,), device="cuda")
    check(fn, x, y, torch.tensor(1.5, requires_grad=True), uses="cross_entropy")


LOSSES = {
    "mean": lambda z, y: F.cross_entropy(z, y),
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum", label_smoothing=0.1),
    "a later mean": lambda z, y: F.cross_entropy(z, y, reduction="none").mean(),
    "each token": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "kl_div": lambda z, y: F.kl_div(z.log_softmax(-1), (2 * z.detach()).softmax(-1), reduction="batchmean"),
    "z-loss": lambda z, y: F.cross_entropy(z, y) + z.logsumexp(-1).square().mean(),
    "log-probabilities": lambda z, y: z.log_softmax(-1).gather(-1, y[:, None]).sum(),
}
STEPS = {
    "times": lambda a, b: a * b,
    "plus": lambda a, b: b + a,
    "minus": lambda a, b: b - a,
    "over": lambda a, b: a / (b.abs() + 1),
    "under": lambda a, b: b / (a * a + 1),
    "where": lambda a, b: torch.where(b > 0, a, b),
    "where not": lambda a, b: torch.where(b > 0, 0.5, a),
    "power": lambda a, b: (a * a + 1) ** b.tanh(),
    "maximum": lambda a, b: torch.maximum(a, b),
    "minimum": lambda a, b: torch.minimum(b, a),
    "addcmul": lambda a, b: torch.addcmul(b, a, b, value=2),
    "atan2": lambda a, b: torch.atan2(a, b),
    "fill": lambda a, b: b.masked_fill(b > 0, a.sum()),
    "mean": lambda a, b: (a * b).mean(),
    "in place": lambda a, b: (a.detach() * 0 + b).mul_(a),
}
SIZE = 3  # of every dimension, so that a gradient of the wrong shape still fits
SHAPES = st.sampled_from([(), (1,), (SIZE,), (SIZE, 1), (SIZE, SIZE), (1, SIZE, SIZE)])


def test_a_scalar_that_weighs_a_readers_terms(default_device):
    def fn(z, scale):
        return (z.log_softmax(-1) * scale.exp()).sum(-1) + z.logsumexp(-1), scale.sin()

    check(fn, leaf(4, 5), torch.tensor(0.7, device="cpu", requires_grad=True), uses="readout", scale=10)


@pytest.mark.parametrize("examples", [20, extended(500)])
def test_random_arithmetic_after_a_loss(default_device, examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # each step of shrinking would compile
    @given(
        st.sampled_from(list(LOSSES)),
        st.booleans(),
        st.lists(st.tuples(st.sampled_from(list(STEPS)), SHAPES, st.booleans()), min_size=1, max_size=3),
        st.booleans(),
    )
    def run(loss, has_head, steps, sums):
        def fn(h, w, y, *others):
            result = LOSSES[loss](F.linear(h, w) if has_head else h, y)
            for place in range(len(steps)):
                result = STEPS[steps[place][0]](result, others[place])
            return result.sum() if sums else result

        torch.manual_seed(0)
        h, w = (torch.randn(SIZE, SIZE, dtype=torch.float64, requires_grad=True) for _ in range(2))
        others = [torch.randn(shape, dtype=torch.float64, requires_grad=trains) for _, shape, trains in steps]
        compiled = compiled_with_lossfuse(fn)
        assert_matches_eager(compiled, fn, h, w, torch.randint(SIZE, (SIZE,)), *others, scale=1000)
        assert operators(compiled)

    run()
