"""Adapters, learned temperatures, masks and loops, each under Thunder and under `defer_logits`."""

import copy
from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import deferred, helpers, readers
from tests.support.heads import flat_loss, gemm_count, head_inputs, peak_bytes, step
from tests.support.readers import entropy, several_labels, token_kl, wide
from thunder_lossfuse import defer_logits, explain, lossfuse_ex, restore_logits

pytestmark = pytest.mark.filterwarnings("ignore:thunder_lossfuse")
ROWS = (4, 6)
STAY = "made whole"  # for any reason


def _check_in_thunder(program, *args, whole=None, norm=2, **options):
    fn = partial(program, F.linear)
    compiled = helpers.compiled_with_lossfuse(fn, **options)
    helpers.assert_matches_eager(compiled, fn, *args, scale=1.0, norm=norm)
    whole = "stay" if whole is STAY else whole
    assert whole in explain(compiled) if whole else "stay" not in explain(compiled), explain(compiled)
    layers = [each for each in helpers.rewritten_operations(compiled) if each.sym.name == "linear"]
    assert whole or not any(each.output.shape[-1] >= 43 for each in layers)
    return compiled


@pytest.fixture(params=["thunder", "deferred"])
def check(request, default_device):
    """`check(program, *args)` runs `program(layer, *args)`, whose logits come from the `layer`."""
    return _check_in_thunder if request.param == "thunder" else partial(deferred.check, steps=2)


def layer_inputs(rows=ROWS, dtype=torch.float32):
    *head, labels = head_inputs(rows, dtype=dtype)
    return labels, *head


def factors(rank=4):
    """In fp32, with values that a bf16 head holds exactly: it rounds an adapter's weight, as autocast would."""
    return [(torch.randn(shape) / 2).bfloat16().float().requires_grad_() for shape in ((rank, 16), (43, rank))]


def adapted(layer, hidden, weight, bias, *adapters):
    """As PEFT writes it."""
    logits = layer(hidden, weight, bias)
    dtype = logits.dtype
    for down, up in zip(adapters[::2], adapters[1::2], strict=True):
        logits = logits + layer(F.linear(hidden.to(down.dtype), down), up) * 1.5
    return wide(logits.to(dtype))


@pytest.mark.parametrize(
    ("loss", "trained", "dtype", "count"),
    [
        (flat_loss, "hAB", torch.bfloat16, 1),
        (flat_loss, "AB", torch.float32, 1),
        (readers.z_loss, "hwbAB", torch.float32, 2),
        (readers.loop_over_rows, "hB", torch.float32, 1),
        (lambda z, y: readers.log_probs(z[..., :-3], y.clamp(max=30)), "hAB", torch.bfloat16, 2),
    ],
)
def test_adapters(check, loss, trained, dtype, count):
    labels, *head = layer_inputs((4, 64), dtype)
    operands = zip("hwbABAB", [*head, *(each for rank in range(count) for each in factors(4 + rank))], strict=False)
    args = [each.requires_grad_(name in trained) for name, each in operands]
    assert "adapter" in explain(check(lambda layer, y, *rest: loss(adapted(layer, *rest), y), labels, *args))


def test_a_teacher_with_an_adapter(check):
    def program(layer, hidden, weight, bias, *teacher):
        with torch.no_grad():
            target = adapted(layer, hidden, *teacher)
        return token_kl(layer(hidden, weight, bias), target)

    rows = 4, 12  # logits that are smaller than their operands would be computed two calls later
    assert "adapter" in explain(check(program, *layer_inputs(rows)[1:], *layer_inputs()[2:], *factors()))


def _under_no_grad(layer, hidden, weight, down, up):
    first, second = layer(hidden, weight), layer(hidden @ down.T, up)
    with torch.no_grad():
        logits = first + second
    return logits + layer(hidden @ down.T, up)


SUMS = {
    "a detached adapter": lambda layer, h, w, a, b: layer(h, w) + layer(h @ a.T, b).detach(),
    "a detached base": lambda layer, h, w, a, b: layer(h, w).detach() + layer(h @ a.T, b),
    "a partial sum under no_grad": _under_no_grad,
    "an adapter with a bias": lambda layer, h, w, a, b: layer(h, w) + layer(h @ a.T, b, w[:, 0]),
    "an adapter that broadcasts": lambda layer, h, w, a, b: layer(h, w) + layer(h[:1] @ a.T, b),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_is_no_adapter(check, name):
    def program(layer, labels, *operands):
        return flat_loss(SUMS[name](layer, *operands), labels)

    check(program, *layer_inputs()[:3], *factors(), whole=STAY)


def with_lora_on_its_head(dtype=torch.float32, defers_first=False, **options):
    """Returns the model, and a copy that stays in eager."""
    peft = pytest.importorskip("peft")
    model = deferred.NanoGpt(tied=False).to(dtype)
    config = peft.LoraConfig(r=4, target_modules=["lm_head", "body"], init_lora_weights=False, **options)
    model = peft.get_peft_model(defer_logits(model) if defers_first else model, config)
    return model, restore_logits(copy.deepcopy(model))


def assert_same_step(run, model, eager, **tolerances):
    ids, found = deferred.tokens(4, 64), []
    for fn, its_model in ((run, model), (lambda *args: eager(*args)[1], eager)):
        torch.manual_seed(1)
        (loss := fn(ids, ids.flip(1))).backward()
        found.append((loss, {name: each for name, each in deferred.gradients(its_model).items() if each is not None}))
    assert any("lm_head" in name for name in found[1][1])
    torch.testing.assert_close(*found, **tolerances)


@pytest.mark.parametrize(("dtype", "defers_first"), [(torch.float32, True), (torch.bfloat16, False)])
def test_peft_under_defer_logits(eager_device, dtype, defers_first):
    model, eager = with_lora_on_its_head(dtype, defers_first, lora_dropout=0.2)
    model = model if defers_first else defer_logits(model)
    tolerances = {"rtol": 0.02, "atol": 1e-3} if dtype is torch.bfloat16 else {}
    assert_same_step(lambda *args: model(*args)[1], model, eager, **tolerances)
    assert "adapter" in explain(model) and deferred.is_fused(model)


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*args)[1]


def test_peft_under_thunder(default_device, via):
    model, eager = with_lora_on_its_head(torch.bfloat16)
    compiled = helpers.compiled_with_lossfuse(Loss(model), via)
    assert_same_step(compiled, model, eager, rtol=0.02, atol=1e-3)
    assert helpers.operators(compiled) == ["linear_cross_entropy"] and "adapter" in explain(compiled)


def test_dropout_before_an_adapter_under_thunder(default_device):
    def fn(labels, hidden, weight, down, up):
        dropped = F.dropout(hidden, 0.3)
        return flat_loss(F.linear(hidden, weight) + F.linear(F.linear(dropped, down), up) * 2, labels), dropped

    labels, hidden, weight, _ = layer_inputs()
    (down, up), compiled = factors(), helpers.compiled_with_lossfuse(fn)
    loss, dropped = compiled(labels, hidden, weight, down, up)
    kept = hidden * (dropped != 0) / 0.7
    expected = flat_loss(F.linear(hidden, weight) + F.linear(F.linear(kept, down), up) * 2, labels)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, (hidden, down, up))) for each in (loss, expected)))
    assert (dropped == 0).any() and helpers.operators(compiled) == ["linear_cross_entropy"]


def test_dora_stays_right(eager_device):
    model, eager = with_lora_on_its_head(use_dora=True)
    assert_same_step(lambda *args: defer_logits(model)(*args)[1], model, eager)
    assert "made whole" in explain(model) and "DoRA" in explain(model)


LEARNED = {
    "cross-entropy": lambda z, y, t, s: flat_loss(z / s, y, label_smoothing=0.1),
    "a factor after a cap, and a slice": lambda z, y, t, s: readers.preference(3 * torch.tanh(z / 3) * s, y),
    "entropy and z-loss": lambda z, y, t, s: readers.clipped_policy(z / s, y) + z.logsumexp(-1).square().mean(),
    "several labels": lambda z, y, t, s: (z / s).log_softmax(-1).gather(-1, several_labels(y, 43)),
    "top logits": lambda z, y, t, s: (z / s).topk(3)[0],
    "both sides of a divergence": lambda z, y, t, s: token_kl(z, t, s) + token_kl(t, z, s),
    "a mixture": lambda z, y, t, s: readers.jensen_shannon(z / s, y, t / s).sum(-1),
    "a detached teacher": lambda z, y, t, s: token_kl(z / s, (t / s).detach()),
    "detached logits": lambda z, y, t, s: flat_loss(z.detach() / s, y) + flat_loss(z, y),
    "detached weights": lambda z, y, t, s: ((z / s).softmax(-1).detach() * (z / s).log_softmax(-1)).sum(-1),
    "a loop": lambda z, y, t, s: readers.loop_over_rows(z / s, y),
    "in place": lambda z, y, t, s: readers.log_probs(z.div_(s), y),
}


@pytest.mark.parametrize(("name", "shape"), [*zip(LEARNED, [(), (4, 1, 1), (*ROWS, 1)] * 4, strict=True)])
def test_a_learned_temperature(check, name, shape):
    def program(layer, temperature, labels, *heads):
        return LEARNED[name](layer(*heads[:3]), labels, layer(*heads[3:]), temperature)

    check(program, (torch.rand(shape) + 0.5).requires_grad_(), *readers.inputs(ROWS))


def _log_add_exp(z, y, t):
    log_q, log_p = z.log_softmax(-1), t.log_softmax(-1)
    log_m = torch.logaddexp(log_q, log_p) - 0.7
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1)


def _to_a_mixture(mix):
    def program(z, y, t):
        q, p = z.softmax(-1), t.softmax(-1)
        return F.kl_div(mix(q, p, z, y).log(), q, reduction="none").sum(-1)

    return program


WITH_A_TEACHER = {
    "logaddexp": (_log_add_exp, None),
    "a weight for each token": (_to_a_mixture(lambda q, p, z, y: q * readers.temperatures(y) + p / 3), None),
    "the student's top classes": (
        lambda z, y, t: (top := z.log_softmax(-1).topk(3)).values - t.log_softmax(-1).gather(-1, top.indices),
        None,
    ),
    "the teacher's top classes": (readers.teachers_top_k, None),
    "renormalised over those": (
        lambda z, y, t: (top := t.topk(3))[0].softmax(-1) * z.gather(-1, top[1]).log_softmax(-1),
        None,
    ),
    "summed over those": (lambda z, y, t: token_kl(z.gather(-1, (top := t.topk(3))[1]), top[0]), None),
    "its own top classes": (lambda z, y, t: z.log_softmax(-1).gather(-1, z.topk(3)[1]), None),
    "parts of the terms": (lambda z, y, t: readers.jensen_shannon(z, y, t)[1:].reshape(-1, 43).sum(-1), None),
    "select, narrow and chunk": (
        lambda z, y, t: (
            entropy(z.select(1, -1)) + sum(entropy(each).sum() for each in z.narrow(1, -4, 4).chunk(3, dim=1))
        ),
        None,
    ),
    "a detached mixture": (_to_a_mixture(lambda q, p, z, y: (q + p).detach()), STAY),
    "a mixture without p": (_to_a_mixture(lambda q, p, z, y: (z / 2).softmax(-1) + p), STAY),
    "a learned weight": (
        _to_a_mixture(lambda q, p, z, y: q * z.logsumexp(-1, keepdim=True) + p),
        "weights of a mixture need a gradient",
    ),
    "classes cut after the softmax": (lambda z, y, t: z.log_softmax(-1)[..., :40].sum(-1), STAY),
    "a temperature before a cap": (
        lambda z, y, t: entropy(torch.tanh(z / readers.temperatures(y))),
        "before a soft cap",
    ),
}


@pytest.mark.parametrize("name", WITH_A_TEACHER)
def test_a_spelling(check, name):
    program, whole = WITH_A_TEACHER[name]
    run = lambda layer, labels, *heads: program(layer(*heads[:3]), labels, layer(*heads[3:]))  # noqa: E731
    check(run, *readers.inputs(ROWS), whole=whole)


def test_a_teachers_padded_vocabulary(check):
    def program(layer, *heads):
        return token_kl(layer(*heads[:3]), layer(*heads[3:])[..., :43])

    check(program, *readers.inputs(ROWS)[1:4], *readers.inputs(ROWS, 64)[4:])


def test_a_router_keeps_its_logits():
    def fn(hidden, weight):
        return F.linear(hidden, weight).softmax(-1).topk(2)[0]

    helpers.check(fn, *head_inputs(ROWS, 16, 8)[:2], uses="softmax")


SELECTED = {
    "cross-entropy": lambda z, y, t: F.cross_entropy(z[y >= 0], y[y >= 0], reduction="none"),
    "sequences": lambda z, y, t: entropy(z[y[:, 0] >= 0, :, :]),
    "after a shift": lambda z, y, t: readers.log_probs(z[:, :-1][y[:, 1:] >= 0], y[:, 1:][y[:, 1:] >= 0]),
    "a mean of the logits": lambda z, y, t: z[:2][y[:2] >= 0].mean() + flat_loss(z, y),
    "both models": lambda z, y, t: token_kl(z[y >= 0], t[y >= 0]),
    "terms": lambda z, y, t: readers.jensen_shannon(z, y, t)[y[:, 1:] >= 0].sum() / 7,
    "several labels": lambda z, y, t: z[y >= 0].log_softmax(-1).gather(-1, several_labels(y, 43)[y >= 0]),
}


@pytest.mark.parametrize("name", SELECTED)
def test_selection_by_a_mask(eager_device, name):
    def program(layer, labels, *heads):
        return SELECTED[name](layer(*heads[:3]), labels, layer(*heads[3:]))

    deferred.check(program, *readers.inputs(ROWS), steps=2)


def _ratio(z, y, t):
    mask = y >= 0
    log_probs = z[mask].float().log_softmax(-1).gather(-1, y[mask].unsqueeze(-1)).squeeze(-1)
    return (log_probs / (y * mask + 1 * mask)[mask]).exp().mean()


def _written_afterwards(z, y, t):
    chosen = z[y >= 0]
    return chosen.logsumexp(-1).sum() + flat_loss(z.mul_(2), y)


def _class_weights(z):
    return torch.arange(43, dtype=z.dtype, device=z.device)


REDUCED = {
    "writes afterwards": _written_afterwards,
    "cross-entropy": lambda z, y, t: F.cross_entropy(z[y > 9] / 2, y[y > 9], _class_weights(z)),
    "a ratio": _ratio,
    "a second mask": lambda z, y, t: z[m := y >= 0].logsumexp(-1).masked_fill((y > 20)[m], 0.0).sum(),
    "metrics": lambda z, y, t: (flat_loss(z, y), z[m := y >= 0].mean(), (z[m].argmax(-1) == y[m]).float().sum()),
    "both models": lambda z, y, t: F.kl_div(F.log_softmax(z[m := y >= 0], -1), t[m].softmax(-1), reduction="batchmean"),
    "terms": SELECTED["terms"],
}


@pytest.mark.parametrize("name", REDUCED)
def test_selection_by_a_mask_and_then_a_sum(check, name):
    check(lambda layer, y, *heads: REDUCED[name](layer(*heads[:3]), y, layer(*heads[3:])), *readers.inputs(ROWS))


def _kl(z, t, **options):
    return F.kl_div(z.log_softmax(-1), t.detach().softmax(-1), **options)


# `x` has the padding in the rows that the mask leaves out, and `s` is a learned number.
PADDED = {
    "a logarithm": (0.0, lambda z, y, x, m, s: x[m].log().sum()),
    "a ratio": (0.0, lambda z, y, x, m, s: (x[m] / x[m].square()).mean()),
    "a softmax": (-torch.inf, lambda z, y, x, m, s: x[m].softmax(-1).square().sum()),
    "a probability": (torch.nan, lambda z, y, x, m, s: readers.at(x[m].softmax(-1), y[m]).sum()),
    "a learned temperature": (torch.nan, lambda z, y, x, m, s: F.cross_entropy(x[m] / s, y[m])),
    "a factor for each class": (torch.nan, lambda z, y, x, m, s: (x[m] * (_class_weights(x) * s)).mean()),
    "a teacher": (-torch.inf, lambda z, y, x, m, s: (_kl(z[m], x[m], reduction="none") * s).sum()),
    "temperatures": (0.0, lambda z, y, x, m, s: readers.log_probs(z[m] / x[..., :1][m], y[m]).sum()),
    "a pole at the filler": (1.0, lambda z, y, x, m, s: ((z[m].logsumexp(-1) - 1).log() * s).sum()),
    "integers as a base": (1.0, lambda z, y, x, m, s: (y.clamp(min=-1).add(1)[m] ** s).mean()),
    "indices": (1.0, lambda z, y, x, m, s: z[m].gather(-1, ((y + 2)[m] - 2).unsqueeze(-1)).mean()),
}


@pytest.mark.parametrize("name", PADDED)
def test_the_rows_that_a_mask_leaves_out_reach_no_gradient(check, name):
    padding, loss = PADDED[name]

    def program(layer, labels, padded, number, *head):
        logits = layer(*head)
        return loss(logits, labels, padded, labels >= 0, number) + flat_loss(logits, labels) + number * 0.0

    labels, *head = layer_inputs()
    padded = (torch.rand(*ROWS, 43) + 0.5).masked_fill(labels[..., None] < 0, padding).requires_grad_()
    assert (labels < 0).any()
    check(program, labels, padded, torch.tensor(0.8, requires_grad=True), *head)


@pytest.mark.parametrize(
    "program", [lambda z, y: z.mean() * z[y >= 0], lambda z, y: torch.exp(z[y >= 0])], ids=["operator", "function"]
)
def test_thunder_says_where_it_takes_selected_rows(program):
    with pytest.raises((ValueError, NotImplementedError), match="by a mask"):
        helpers.compiled_with_lossfuse(program)(*readers.logit_inputs(ROWS)[:2])


@pytest.mark.parametrize(
    "program",
    [
        lambda z, y: z[y >= 0],
        lambda z, y: z[y >= 0].sum() / len(y[y >= 0]),
        lambda z, y: z[y >= 0].sum() / z[y >= 0].shape[0],
        lambda z, y: z[y >= 0].sum(0).sum(),
        lambda z, y: z[y >= 0].__iadd__(1).sum(),
        lambda z, y: z[y >= 0].softmax(-2).sum(),
        lambda z, y: (z[y >= 0] * z[y < 0]).sum(),
        lambda z, y: (y[y >= 0] * y[0]).sum(),
        lambda z, y: (y[y >= 0] * y[y >= 0].unsqueeze(-1)).sum(),
        lambda z, y: F.cross_entropy(z[y >= 0], y[0]),
    ],
)
def test_thunder_refuses_what_depends_on_the_number_of_selected_rows(program):
    with pytest.raises(NotImplementedError, match=r"by a mask|Selected"):
        helpers.compiled_with_lossfuse(program)(*readers.logit_inputs(ROWS)[:2])


def _written_under_no_grad(z, t):
    with torch.no_grad():
        z.div_(t)
    return z


def _written_through(view):
    def write(z, t):
        view(z).mul_(2)
        return z

    return write


@pytest.mark.parametrize(
    ("write", "whole"),
    [
        (lambda z, t: z.__itruediv__(t).__imul__(2), None),
        (lambda z, t: (z.view(4, 6, 43).div_(3).tanh_() * 3).div_(t), None),
        (lambda z, t: z.div_(t).cumsum(-1), "cumsum reads them"),
        (lambda z, t: (z * 3) + z.div_(t), "added to the logits"),
        (_written_through(lambda z: z[1:]), "through another view"),
        (_written_through(torch.Tensor.detach), "through another view"),
        (_written_under_no_grad, "div reads them"),
    ],
)
def test_writes_to_deferred_logits(eager_device, write, whole):
    def program(layer, labels, *head):
        return readers.log_probs(write(layer(*head), readers.temperatures(labels)), labels)

    deferred.check(program, *layer_inputs(), whole=whole)


@pytest.mark.parametrize("program", [readers.loop_over_rows, helpers.extended(readers.loop_with_temperatures)])
@pytest.mark.parametrize("front_end", ["thunder", "deferred"])
def test_a_loop_over_many_rows_costs_what_one_reader_does(as_a_large_head, front_end, program):
    hidden, weight, _, labels = head_inputs((14, 4), 64, 1024, ignored=0)
    layer = deferred.deferred_layer() if front_end == "deferred" else F.linear

    def fn(hidden, weight):
        return program(layer(hidden, weight), labels).square().sum()

    run = partial(step, thunder.jit(fn, executors=[lossfuse_ex]) if layer is F.linear else fn, hidden, weight)
    run()
    assert gemm_count(run, 56, weight) <= 4
    copies = front_end == "deferred"  # for late reads
    assert peak_bytes(run) < (3 + copies) * weight.nbytes
