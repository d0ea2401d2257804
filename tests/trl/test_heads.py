"""Each of TRL's two functions against ours, and what `patch_trl` does where it cannot serve."""

import importlib
import inspect
import sys

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.head.test_small_differences import confident_head, relative_errors, student_near_its_teacher
from tests.soak.deferred_programs import selective
from tests.support.heads import gemm_count, head_inputs, step
from tests.support.helpers import assert_matches_eager
from thunder_lossfuse import patch_trl

trl = pytest.importorskip("trl", minversion="1.21")  # `test_trainers.py` also runs on the oldest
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
    without_numpy = [each.item() if isinstance(each, np.generic) else each for each in args]  # for TRL's kernels
    for function, given in ((ours()[place], args), (THEIRS[place], without_numpy)):
        torch.manual_seed(1)
        results = function.apply(*given)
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


def test_a_repeated_id_of_a_support_counts_once(eager_device):
    *operands, labels = head_inputs(ignored=0)
    support = (labels[:, None] + torch.tensor([3, 0, 3, 5, 0, 3])) % 43
    assert_alike(0, (*operands, labels, 0.7, 16, None, 1.0, (), support, support[:, :4]), (0, 5))


@pytest.mark.parametrize("has_support", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_confident_tokens(eager_device, dtype, has_support):
    def values(function, place, hidden, weight):
        return function.apply(hidden, weight, None, labels, 1.0, 64, None, 1.0, (), support, labels[:, None])[place]

    def plain(function, hidden, weight):
        return function.apply(hidden, weight, None, labels, 1.0, 64)[0]

    *operands, labels = confident_head(dtype)
    support = labels[:, None] + torch.arange(20) if has_support else None
    for each in (plain, lambda f, *args: values(f, 0, *args), lambda f, *args: values(f, 5, *args)):
        found = [step(lambda *args: each(f[0], *args), *operands) for f in (ours(), THEIRS)]  # noqa: B023
        assert found[1][0].abs().max() < 2e-7 and max(relative_errors(*found)) < 0.01


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_small_divergence_in_bf16(eager_device, beta, autocast):
    """Under autocast TRL rounds the factors, but not the bias."""
    args = student_near_its_teacher(torch.float32 if autocast else torch.bfloat16)
    args = *args[:5], args[5] + torch.randn_like(args[5]) / 100
    with torch.autocast(eager_device, torch.bfloat16, autocast):
        found = [step(lambda *each: f[1].apply(*each, beta)[0].mean(), *args) for f in (ours(), THEIRS)]  # noqa: B023
    assert found[1][0] < 2e-3 and max(relative_errors(*found)) < 0.01


def test_a_padded_vocabulary(eager_device):
    *operands, labels = head_inputs(ignored=0)
    ids = torch.stack([labels % 40, labels * 0 + 7], 1)
    assert_alike(0, (*operands, labels % 40, 0.7, 16, 3.0, 1.5, EVERYTHING, None, None, 40), (0, 1))
    assert_alike(0, (*operands, labels % 40, 0.7, 16, None, 1.0, (), ids, ids, 40), (0, 5))
    teacher = [each.detach() for each in head_inputs(width=24, classes=48)[:3]]
    for classes in (40, None):
        assert_alike(1, (*operands, *teacher, 0.3, 0.7, 1.0, None, 1.0, None, classes), (0,))


def test_a_list_of_outputs_and_numpys_numbers(eager_device):
    *operands, labels = head_inputs(ignored=0)
    assert_alike(0, (*operands, labels, np.float32(0.5), 16, np.float64(3), 1, ["entropy", "is_top1"]), (0, 1))
    assert_alike(1, (*operands, *(each.detach().flip(0) for each in operands), np.float64(0.25)), (0,))


@pytest.mark.parametrize("options", [{}, {"context_fn": selective("mm", "sum", "div", "new_empty")}], ids=len)
def test_two_checkpoints_in_one_step(eager_device, options):
    def loss(function, hidden, weight):
        def part(rows):
            return function.apply(hidden[rows], weight, None, labels[rows], 1.0, 16)[0].sum()

        return sum(checkpoint(part, rows, use_reentrant=False, **own) for rows in (slice(12), slice(12, None)))

    hidden, weight, _, labels = head_inputs(ignored=0)
    own = {}
    expected, own = step(lambda *args: loss(THEIRS[0], *args), hidden, weight), options
    for _ in range(3):  # the guess changes after the first backward pass, and so between a checkpoint's two runs
        torch.testing.assert_close(step(lambda *args: loss(ours()[0], *args), hidden, weight), expected)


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


class OtherParameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        return hidden @ weight.T


def changed(place, **changes):
    """TRL's function, with a new meaning for some of its arguments."""

    class Changed(THEIRS[place]):
        @classmethod
        def apply(cls, *args):
            named = inspect.signature(cls.forward).bind(None, *args).arguments
            given = {name: changes.get(name, lambda value: value)(value) for name, value in named.items()}
            return THEIRS[place].apply(*list(given.values())[1:])

    return Changed


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (distillation, "ChunkedDivergenceFunction", OtherParameters, "has other parameters"),
        (utils, "_ChunkedLogProbFunction", None, "is missing"),
        (utils, "_ChunkedLogProbFunction", changed(0, temperature=lambda each: 1 / each), "computes something else"),
        (utils, "_ChunkedLogProbFunction", changed(0, support_ids=lambda _: None), "computes something else"),
        (utils, "_ChunkedLogProbFunction", changed(0, targets=lambda each: each.tolist()), "fails on the arguments"),
        (distillation, "ChunkedDivergenceFunction", changed(1, beta=lambda each: 1 - each), "computes something else"),
        (distillation, "ChunkedDivergenceFunction", changed(1, vocab_size=lambda _: None), "computes something else"),
    ],
)
def test_a_trl_whose_functions_differ_stays_as_it_is(monkeypatch, owner, name, value, reason):
    patch_trl(False)
    assert ours() == THEIRS
    monkeypatch.setattr(owner, name, value)
    before = ours()
    with pytest.warns(UserWarning, match=reason):
        assert not patch_trl()
    assert ours() == before


class Later(THEIRS[0]):
    """As a release that appends a parameter and a result."""

    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping=None, logit_scale=1.0, outputs=(), offset=0.0):  # fmt: skip  # noqa: E501
        raise NotImplementedError

    @classmethod
    def apply(cls, *args):
        log_probs, *others = THEIRS[0].apply(*args[:9])
        return log_probs + sum(args[9:]), *others, None


def test_a_later_release_gets_the_calls_that_use_what_is_new(monkeypatch):
    patch_trl(False)
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Later)
    monkeypatch.setattr(trl, "__version__", "2.0.0")
    assert patch_trl()
    args = *head_inputs(ignored=0), 1.0, 16, None, 1.0
    for more in ([("entropy",)], [("entropy",), 0.0]):
        found = ours()[0].apply(*args, *more)
        torch.testing.assert_close(found, Later.apply(*args, *more))
        assert found[0].grad_fn.name() == "_ReadBackward"
    for more, reason in (([(), 2.0], "its argument offset"), ([("variance",)], "the output variance")):
        with pytest.warns(UserWarning, match=f"does not know {reason}"):
            torch.testing.assert_close(ours()[0].apply(*args, *more), Later.apply(*args, *more), rtol=0, atol=0)
    patch_trl(False)


def test_patching_draws_no_random_number_and_works_in_any_mode():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert patch_trl()
    assert torch.get_rng_state().equal(state)


def test_bad_calls(monkeypatch):
    with pytest.raises(TypeError, match="applies to all trainers"):
        patch_trl(object())
    with pytest.raises(ValueError, match="memory_budget"):
        patch_trl(memory_budget=0)
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match=r"\[trl\]"):
        patch_trl()
