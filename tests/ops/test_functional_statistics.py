"""`linear_statistics` and `linear_js_div`, tensor temperatures, float masks and adapters."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.heads import BUDGETS, gemm_count, head_inputs, peak_bytes, tune
from tests.support.helpers import (
    assert_matches_eager,
    compiled_with_lossfuse,
    extended,
    operators,
    values_and_gradients,
)
from tests.support.readers import several_labels, wide
from thunder_lossfuse import explain, functional

EVERYTHING = {"entropy": True, "logsumexp": True, "mean_logit": True, "top_k": 2}
ROWS = (3, 5)


def statistics(hidden, weight, bias, labels, temperature=0.7, *adapter, **options):
    named = {"linear_bias": bias, "temperature": temperature, "adapter": adapter or None}
    found = functional.linear_statistics(hidden, weight, labels, **named, **options)
    return tuple(each for each in found if each is not None)


def plain_statistics(
    hidden, weight, bias, labels, temperature=0.7, *adapter, softcap=None, memory_budget=None, **asked
):
    z = F.linear(hidden, weight, bias)
    z = wide(z + F.linear(*adapter) if adapter else z)
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature
    ids = labels if labels.ndim == z.ndim else labels[..., None]
    found = {"entropy": readers.entropy(z), "logsumexp": z.logsumexp(-1), "mean_logit": z.mean(-1)}
    values = [z.log_softmax(-1).gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, 0).view(labels.shape)]
    values += [each for name, each in found.items() if asked.get(name)]
    values += z.log_softmax(-1).topk(asked["top_k"]) if asked.get("top_k") else ()
    skipped = (ids < 0).all(-1)
    return tuple(each.masked_fill(skipped if each.ndim < z.ndim else skipped[..., None], 0) for each in values)


def js_div(hidden, weight, bias, *rest, beta=0.3, **options):
    *teacher, teacher_bias, temperature, mask = rest
    named = {"linear_bias": bias, "teacher_bias": teacher_bias, "temperature": temperature, "mask": mask}
    return functional.linear_js_div(hidden, weight, *teacher, beta=beta, **named, **options)


def plain_js_div(hidden, weight, bias, *rest, beta=0.3, reduction="mean", memory_budget=None):
    *teacher, temperature, mask = rest
    q, p = ((wide(F.linear(*each)) / temperature).softmax(-1) for each in ((hidden, weight, bias), teacher))
    pairs = [(p, q, 1)] if beta == 0 else [(q, p, 1)]
    if 0 < beta < 1:
        pairs = [(p, m := beta * p + (1 - beta) * q, beta), (q, m, 1 - beta)]
    losses = sum(share * (first * (first.log() - second.log())).sum(-1) for first, second, share in pairs) * mask
    return losses if reduction == "none" else losses.sum() / (mask.sum() if reduction == "mean" else 1)


def distillation_inputs(temperature=2.0, rows=ROWS, classes=43, dtype=torch.float32):
    labels, *heads = readers.inputs(rows, classes, dtype)
    return *heads, temperature, torch.rand(rows) * (labels >= 0)


def temperature_of(shape, trains=True):
    return (torch.rand(shape) + 0.5).requires_grad_(trains)


def adapter_of(rows=ROWS, classes=43, dtype=torch.float32, rank=8):
    return head_inputs(rows, rank, classes, dtype)[:2]


def check(ours, plain, *args, norm=torch.inf, **options):
    pair = [lambda *given, fn=fn: fn(*given, **options) for fn in (ours, plain)]
    assert_matches_eager(*pair, *args, scale=10.0 if norm == torch.inf else 1.0, norm=norm)


def with_labels(count, *args, **options):
    *operands, labels = head_inputs(*args, **options)
    several = several_labels(labels, len(operands[1]), count or 2).masked_fill(labels[..., None] < 0, -100)
    several[0, ..., -1] = -100
    return *operands, several if count else labels


@pytest.fixture
def on_kernels(chunk_device, as_a_large_head, request, monkeypatch):
    if "triton" in request.node.name:
        tune(monkeypatch, has_kernels=True)


@pytest.mark.usefixtures("on_kernels")
class TestOnEachBackEnd:
    @pytest.mark.parametrize(("count", "budget"), [extended(None, None), (3, BUDGETS[2]), extended(3, BUDGETS[1])])
    def test_all_statistics(self, count, budget):
        args = *with_labels(count, ROWS, 16, 403), temperature_of((3, 1, 1)), *adapter_of(classes=403)
        check(statistics, plain_statistics, *args, **EVERYTHING, softcap=5.0, memory_budget=budget)

    @pytest.mark.parametrize(
        ("beta", "reduction", "learns", "budget"),
        [
            (0.3, "mean", False, 4000),
            (0.5, "none", True, None),
            (0.0, "sum", False, None),
            extended(1.0, "mean", True, None),
        ],
    )
    def test_divergences(self, beta, reduction, learns, budget):
        args = distillation_inputs(temperature_of((*ROWS, 1), learns), classes=203 if budget else 43)
        check(js_div, plain_js_div, *args, beta=beta, reduction=reduction, memory_budget=budget)

    def test_classes_that_one_side_or_both_rule_out(self):
        hidden, weight, bias, *teacher, temperature, mask = distillation_inputs()
        with torch.no_grad():
            bias[:6], teacher[2][3:9] = -math.inf, -math.inf
        found = values_and_gradients(js_div, (hidden, weight, bias, *teacher, temperature, mask), upstreams := [])
        finite = bias.clamp(min=-100).detach().requires_grad_(), *teacher[:2], teacher[2].clamp(min=-100)
        expected = values_and_gradients(plain_js_div, (hidden, weight, *finite, temperature, mask), upstreams)
        torch.testing.assert_close(found, expected)


@pytest.mark.usefixtures("eager_device", "as_a_large_head")
class TestInEager:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
    @pytest.mark.parametrize("budget", BUDGETS)
    def test_dtypes_and_budgets(self, dtype, budget):
        rows, options = (4, 64), {"norm": 2, "memory_budget": budget}
        args = *with_labels(3, rows, dtype=dtype), temperature_of((*rows, 1)), *adapter_of(rows, dtype=dtype)
        check(statistics, plain_statistics, *args, entropy=True, **options)
        check(js_div, plain_js_div, *distillation_inputs(2.0, rows, dtype=dtype), **options)

    @pytest.mark.parametrize("shape", [(), (3, 1), (3, 5), (1, 5, 1)])
    @pytest.mark.parametrize("trained", ["hwt", "h", "t"])
    def test_shapes_of_a_temperature(self, shape, trained):
        def plain(hidden, weight, labels, t):
            return plain_statistics(hidden, weight, None, labels, t[..., None] if t.ndim == 2 else t)[0]

        hidden, weight, _, labels = head_inputs(ROWS)
        args = hidden.requires_grad_("h" in trained), weight.requires_grad_("w" in trained), labels
        args += (temperature_of(shape, "t" in trained),)
        check(lambda h, w, y, t: functional.linear_log_probs(h, w, y, temperature=t), plain, *args)
        check(lambda h, w, y, t: functional.log_probs(F.linear(h, w), y, temperature=t), plain, *args)

    def test_the_top_classes_under_a_negative_factor_and_with_no_labels(self):
        hidden, weight, _, _ = head_inputs(ROWS, 16, 1000)
        temperature = torch.tensor([[1.0], [-2.0], [0.5]])
        found = functional.linear_statistics(hidden, weight, top_k=3, temperature=temperature)
        expected = (F.linear(hidden, weight) / temperature[..., None]).log_softmax(-1).topk(3)
        torch.testing.assert_close((found.top_log_probs, found.top_classes), tuple(expected))
        assert found[:4] == (None,) * 4

    def test_a_teacher_that_the_student_nearly_matches(self):
        """The gradient at its top classes is a small difference, which bf16 must not round before."""
        hidden, weight, _, _ = head_inputs((256,), 16, dtype=torch.bfloat16)
        hidden, weight = (each.detach().round().requires_grad_() for each in (hidden, 2 * weight))
        p, ids = F.linear(hidden, weight).detach().float().softmax(-1).topk(8)
        loss = lambda fn: lambda h, w: (fn(h, w, None, ids, 1.0)[0] * p).sum()  # noqa: E731
        assert_matches_eager(loss(statistics), loss(plain_statistics), hidden, weight, norm=2)

    def test_second_derivatives(self):
        def twice(fn, **options):
            def run(*args):
                trained = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
                loss = sum(each.square().sum() for each in fn(*args, **options) if each.is_floating_point())
                return torch.autograd.grad(loss, trained, create_graph=True)

            return run

        args = *with_labels(3, ROWS, dtype=torch.float64), temperature_of(()).double()
        assert_matches_eager(twice(statistics, **EVERYTHING), twice(plain_statistics, **EVERYTHING), *args, scale=1e3)
        args = distillation_inputs(temperature_of(()).double(), dtype=torch.float64)
        assert_matches_eager(twice(js_div, reduction="none"), twice(plain_js_div, reduction="none"), *args, scale=1e3)

    def test_an_adapter_beside_a_frozen_weight_costs_no_copy_and_no_gemm(self):
        hidden, weight, _, labels = head_inputs((64,), 256, 2048, ignored=0)
        adapter, weight = adapter_of((64,), 2048), weight.detach()

        def step():
            functional.linear_cross_entropy(hidden, weight, labels, adapter=adapter).backward()

        assert gemm_count(step, 64, weight) == 2 + 3 * 8 / 256
        assert peak_bytes(step) < weight.nbytes / 2

    def test_results_may_be_changed_in_place(self):
        def changed(fn):
            def run(*args):
                log_probs, top, classes = fn(*args, top_k=2)
                return log_probs.mul_(2), top.add_(1), classes + 0

            return run

        check(changed(statistics), changed(plain_statistics), *head_inputs(ROWS))

    def test_autocast(self, eager_device):
        autocast, rows = torch.autocast(eager_device, torch.bfloat16), (4, 64)
        args = *with_labels(3, rows), temperature_of((4, 1, 1)), *adapter_of(rows)
        check(autocast(statistics), autocast(plain_statistics), *args, entropy=True, norm=2)
        check(autocast(js_div), autocast(plain_js_div), *distillation_inputs(rows=rows), norm=2)


def _frozen():
    hidden, weight, bias, labels = head_inputs(ROWS)
    return hidden, weight.detach(), bias.detach(), labels, temperature_of((3, 1, 1), trains=False)


COMPILED = {
    "statistics": (
        lambda *args: statistics(*args, **EVERYTHING),
        lambda *args: plain_statistics(*args, **EVERYTHING),
        lambda: (*with_labels(3, ROWS), temperature_of((3, 1, 1)), *adapter_of()),
    ),
    "a frozen head": (statistics, plain_statistics, _frozen),
    "Jensen-Shannon": (js_div, plain_js_div, distillation_inputs),
    "a learned temperature": (js_div, plain_js_div, lambda: distillation_inputs(temperature_of(()))),
}


@pytest.mark.parametrize("name", COMPILED)
def test_under_torch_compile(eager_device, name):
    ours, plain, inputs = COMPILED[name]
    backend = "inductor" if eager_device == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert_matches_eager(compiled, plain, *inputs(), scale=10.0)
    assert any(each.name.startswith("lossfuse::linear") for each in profiler.events())


@pytest.mark.parametrize("name", ["statistics", "a learned temperature", extended("Jensen-Shannon")])
def test_under_thunder(default_device, via, name):
    ours, plain, inputs = COMPILED[name]
    compiled = compiled_with_lossfuse(ours, via)
    assert_matches_eager(compiled, plain, *inputs(), scale=10.0)
    assert operators(compiled) == ["linear_readout"], explain(compiled)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": None}, ValueError, "needs a target"),
        ({"target": torch.zeros(5, 3, dtype=torch.int64)}, ValueError, "target must have the shape"),
        ({"target": torch.zeros(ROWS)}, TypeError, "int64"),
        ({"target": torch.full((*ROWS, 2), 43)}, IndexError, "43 is out of bounds"),
        ({"top_k": 44}, ValueError, "top_k"),
        ({"temperature": torch.ones(5)}, ValueError, "temperature must be a scalar"),
        ({"temperature": torch.ones((), dtype=torch.int64)}, ValueError, "floating-point"),
        ({"adapter": torch.ones(3)}, TypeError, "adapter must be two tensors"),
        ({"adapter": (torch.ones(*ROWS, 2), torch.ones(2, 43))}, ValueError, "adapter's hidden states"),
        ({"linear_bias": torch.ones(3)}, ValueError, "have the shapes"),
    ],
)
def test_bad_calls(options, error, message):
    hidden, weight, _, labels = head_inputs(ROWS)
    with pytest.raises(error, match=message):
        functional.linear_statistics(hidden, weight, **{"target": labels} | options)


def test_bad_divergences():
    *args, mask = distillation_inputs()
    with pytest.raises(ValueError, match="beta must be"):
        js_div(*args, mask, beta=1.5)
    with pytest.raises(ValueError, match="mask gets no gradient"):
        js_div(*args, mask.requires_grad_())
