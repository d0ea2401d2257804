"""Each of TRL's two functions against ours, and what `patch_trl` does where it cannot serve."""

import importlib
import sys

import pytest
import torch

from tests.support.heads import gemm_count, head_inputs
from tests.support.helpers import assert_matches_eager
from thunder_lossfuse import patch_trl

trl = pytest.importorskip("trl")
utils, distillation = (importlib.import_module(f"trl.trainer.{name}") for name in ("utils", "distillation_trainer"))
THEIRS = utils._ChunkedLogProbFunction, distillation.ChunkedDivergenceFunction
EVERYTHING = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def _patched():
    assert patch_trl()
    yield
    patch_trl(False)


def ours():
    return utils._ChunkedLogProbFunction, distillation.ChunkedDivergenceFunction


def assert_alike(place, args, trained, upstream=torch.randn_like):
    """`trained` are the places of the results that get a gradient."""
    found = []
    for function in (ours()[place], THEIRS[place]):
        torch.manual_seed(1)
        results = function.apply(*args)
        outputs, inputs = (
            [results[each] for each in trained],
            [each for each in args[:3] if each is not None and each.requires_grad],
        )
        found.append((results, torch.autograd.grad(outputs, inputs, [*map(upstream, outputs)])))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("trained", [(0,), (0, 1), (1,)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_all_statistics(eager_device, cap, trained, is_frozen):
    hidden, weight, bias, labels = head_inputs(ignored=0)
    head = [each.detach() if is_frozen else each for each in (weight, bias)]
    labels[:8] = (hidden @ weight.T + bias).argmax(-1)[:8]
    assert_alike(0, (hidden, *head, labels, 0.7, 16, cap, 1.5, EVERYTHING, None, None), trained)


@pytest.mark.parametrize(("has_support", "has_scores"), [(True, False), (False, True), (True, True)])
def test_a_samplers_support_and_scored_ids(eager_device, has_support, has_scores):
    *operands, labels = head_inputs(ignored=0)
    support = ((labels[:, None] + torch.arange(5)) % 43).masked_fill(
        torch.arange(5) > torch.arange(24)[:, None] % 5, -1
    )
    ids = support if has_support else None, support[:, :3] if has_scores else None
    assert_alike(0, (*operands, labels, 0.7, 16, None, 1.0, ("entropy",), *ids), (0, 1, 5)[: 2 + has_scores])


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("upstream", [torch.randn_like, torch.ones_like])
def test_divergences(eager_device, beta, upstream):
    teacher = [each.detach() for each in head_inputs(width=24)[:3]]
    for _ in range(2):
        assert_alike(1, (*head_inputs()[:3], *teacher, beta, 0.7, 1.5, 3.0, 0.5, None), (0,), upstream)


def test_a_loss_that_has_been_a_plain_sum_takes_three_gemms(eager_device, as_a_large_head):
    hidden, weight, _, labels = head_inputs(ignored=0)
    args = hidden, weight, None, labels, 1.0, 16, None, 1.0, ("entropy", "is_top1"), None, None
    even, uneven, zeros = (lambda each: torch.full_like(each, -0.3)), torch.randn_like, torch.zeros_like
    steps = even, even, zeros, uneven, even, even, even
    run = lambda upstream: ours()[0].apply(*args)[0].backward(upstream(torch.empty(24)))  # noqa: E731
    assert [gemm_count(lambda: run(each), 24, weight) for each in steps] == [4, 3, 3, 6, 4, 4, 3]  # noqa: B023
    for upstream in steps:
        assert_alike(0, args, (0,), upstream)


@pytest.mark.parametrize("upstream", [torch.randn_like, torch.ones_like])
def test_a_reference_gets_the_policys_bits_with_the_softmax_inside_the_gemm(in_gemm, upstream):
    hidden, weight, _, labels = head_inputs((40,), 64, 203, torch.bfloat16, ignored=0)

    def log_probs(outputs):
        return ours()[0].apply(hidden, weight, None, labels, 0.7, 16, None, 1.0, outputs, None, None)[0]

    with torch.no_grad():
        reference = log_probs(("log_probs",))
    for _ in range(2):
        policy = log_probs(EVERYTHING)
        policy.backward(upstream(policy))
        torch.testing.assert_close(policy, reference, rtol=0, atol=2e-6)
    assert in_gemm[:2] == ["sums", "sums"]


def test_autocast_and_an_fp32_head(eager_device):
    def plain(hidden, weight, bias, labels):
        return torch.nn.functional.linear(hidden, weight, bias).float().log_softmax(-1).gather(1, labels[:, None])[:, 0]

    autocast = torch.autocast(eager_device, torch.bfloat16)
    patched = autocast(lambda *args: ours()[0].apply(*args, 1.0, 16)[0])
    assert_matches_eager(patched, autocast(plain), *head_inputs((256,), ignored=0), norm=2)


def test_no_token(eager_device):
    hidden, weight, bias, labels = head_inputs(ignored=0)
    ours()[0].apply(hidden[:0], weight, bias, labels[:0], 1.0, 16)[0].sum().backward()
    assert not weight.grad.any()


def test_a_weight_that_deepspeed_shards_is_left_to_trl():
    hidden, weight, bias, labels = head_inputs(ignored=0)
    weight.ds_id = 0
    with pytest.warns(UserWarning, match="TRL's own head runs, as DeepSpeed"):
        result = ours()[0].apply(hidden, weight, bias, labels, 1.0, 16)[0]
    assert result.grad_fn.name().startswith("ChunkedLogProbFunction")


class Changed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        return hidden @ weight.T


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (trl, "__version__", "1.21.0", "knows TRL 1.20, and this is 1.21.0"),
        (distillation, "ChunkedDivergenceFunction", Changed, "has other parameters"),
        (utils, "_ChunkedLogProbFunction", None, "is missing"),
    ],
)
def test_an_unknown_trl_stays_as_it_is(monkeypatch, owner, name, value, reason):
    patch_trl(False)
    assert ours() == THEIRS
    monkeypatch.setattr(owner, name, value)
    before = ours()
    with pytest.warns(UserWarning, match=reason):
        assert not patch_trl()
    assert ours() == before


def test_bad_calls(monkeypatch):
    with pytest.raises(TypeError, match="applies to all trainers"):
        patch_trl(object())
    with pytest.raises(ValueError, match="memory_budget"):
        patch_trl(memory_budget=0)
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match=r"\[trl\]"):
        patch_trl()
