"""What the Thunder front end fuses after a linear layer is fused here too, with few GEMMs."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.deferred import Layer, check, deferred_layer, is_fused, on_head
from tests.support.heads import BUDGETS, flat_loss, gemm_count, head_inputs, peak_bytes, step
from tests.support.helpers import DTYPES, as_list
from tests.support.readers import WITH_A_TEACHER, WITH_LABELS, at, entropy, token_kl, wide
from tests.thunder.passes.test_projection import HEADS, ROWS
from thunder_lossfuse import explain, functional

pytestmark = pytest.mark.usefixtures("eager_device")

CLASS_LOSSES = {
    "plain": flat_loss,
    "sum": partial(flat_loss, reduction="sum"),
    "each token": lambda z, y: flat_loss(z, y, reduction="none"),
    "another ignore_index": lambda z, y: flat_loss(z, y.clamp(min=0), ignore_index=0),
    "weights and smoothing": lambda z, y: flat_loss(z, y, torch.linspace(1, 2, 43).to(z), label_smoothing=0.1),
    "smoothing after a cut": lambda z, y: flat_loss(z[..., :20], y.clamp(max=19), label_smoothing=0.1),
    "weights after a cut": lambda z, y: flat_loss(
        z[..., 3:], y.clamp(max=39), torch.linspace(1, 2, 40).to(z), label_smoothing=0.1
    ),
    "NumPy's numbers": lambda z, y: flat_loss(z, y, ignore_index=np.int64(-100), label_smoothing=np.float32(0.25)),
    "a shift": lambda z, y: flat_loss(z[..., :-1, :].contiguous(), y[..., 1:]),
    "classes second": lambda z, y: F.cross_entropy(z[1:].transpose(1, 2), y[1:], reduction="none"),
    "classes second, by mT": lambda z, y: F.cross_entropy(z.mT, y),
    "time first": lambda z, y: flat_loss(z.transpose(0, 1), y.T, reduction="none"),
    "the last position": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1].clamp(min=0)),
    "a soft cap and a temperature": lambda z, y: flat_loss(torch.tanh(z / 3) * 3 / 0.7, y),
    "a clone": lambda z, y: flat_loss(z.clone(), y),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "the module": lambda z, y: torch.nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten()),
    "changed in place": lambda z, y: flat_loss(z, y).mul_(3),
    "all ignored": lambda z, y: flat_loss(z, y * 0 - 100, reduction="sum"),
}


def smoothed_as_in_trainer(z, y):
    log_p, labels = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1), y[..., 1:, None]
    picked, summed = log_p.gather(dim=-1, index=labels.clamp(min=0)), log_p.sum(dim=-1, keepdim=True, dtype=z.dtype)
    return 0.9 * picked.masked_fill_(labels < 0, 0.0).sum() + 0.1 * summed.masked_fill_(labels < 0, 0.0).sum() / 43


def everything(z, y, t):
    with torch.no_grad():
        logged = entropy(z).mean(), z.argmax(-1)
    loss = flat_loss(z, y, label_smoothing=0.1) + 0.1 * z.logsumexp(-1).square().mean()
    loss = loss + token_kl(z, t).mean() + token_kl(t, z).mean() + readers.masked_mean(at(z.log_softmax(-1), y // 2), y)
    return loss, *logged


OTHER_READERS = {
    "Trainer's smoothing": smoothed_as_in_trainer,
    "a probability that is changed in place": lambda z, y: at(z.softmax(-1), y).mul_(3),
    "max": lambda z, y: tuple(z.max(-1)),
    "z less an unsqueezed logsumexp": lambda z, y: at(z - z.logsumexp(-1).unsqueeze(-1), y),
    "a softmax's dtype": lambda z, y: at(F.log_softmax(z, -1, dtype=torch.float64), y),
    "a trained factor for each row": lambda z, y: (z.log_softmax(-1) * z.logsumexp(-1, keepdim=True)).sum(-1),
    "rows by their index": lambda z, y: torch.stack([at(z[row].log_softmax(-1), y[row]) for row in range(4)]),
    "three temperatures": lambda z, y: sum((z / each).logsumexp(-1) for each in (1, 2, 3)),
    "fourteen labels": lambda z, y: sum(at(z.log_softmax(-1), (y + each) % 43) for each in range(14)),
}
GIVEN = {
    "rows that sum to 0 or to 2": lambda z, y, t: F.kl_div(
        z.log_softmax(-1), t.softmax(-1) * (y[..., None] % 3), reduction="batchmean"
    ),
    "logarithms off by a constant": lambda z, y, t: sum(
        F.kl_div(*pair, reduction="none", log_target=True).sum(-1) * factor
        for pair, factor in (
            ((z.log_softmax(-1), t.log_softmax(-1) + 0.5), 1),
            ((t.log_softmax(-1) - 0.5, z.log_softmax(-1)), 2),
        )
    ),
    "one-hot targets": lambda z, y, t: (F.one_hot(y[:, 1:].clamp(min=0), 43).to(t) * -z[:, 1:].log_softmax(-1)).sum(-1),
    "a cross-entropy under the student": lambda z, y, t: (z.softmax(-1) * (t.log_softmax(-1) + 0.5)).sum(-1),
}
PROGRAMS = CLASS_LOSSES | WITH_LABELS | readers.ONLY_FROM_HIDDEN | OTHER_READERS


def with_teacher(program, teacher):
    def run(head, labels, *operands):
        teachers = teacher if hasattr(head, "_lossfuse_deferral") else head
        return program(wide(head(*operands[:3])), labels, wide(teachers(*operands[3:])))

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_its_first_step_and_its_second(name, dtype):
    check(on_head(PROGRAMS[name], wide), *head_inputs((4, 64), dtype=dtype), steps=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*WITH_A_TEACHER, "everything"])
def test_distillation(name, dtype):
    program = with_teacher(WITH_A_TEACHER.get(name, everything), teacher := deferred_layer())
    student = check(program, *readers.inputs((4, 64), dtype=dtype), steps=2)
    assert "teacher's linear" in explain(student) and is_fused(teacher)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [each for each in WITH_A_TEACHER | GIVEN if each not in readers.MIXTURES])
def test_a_teacher_that_is_not_deferred(name, dtype):
    def program(head, labels, *operands):
        return (WITH_A_TEACHER | GIVEN)[name](wide(head(*operands[:3])), labels, wide(F.linear(*operands[3:])))

    check(program, *readers.inputs((4, 64), dtype=dtype), steps=2)


@pytest.mark.parametrize("name", [*PROGRAMS, *WITH_A_TEACHER])
def test_a_plain_sum_in_the_steps_that_prepare_its_gradient(name):
    def summed(*args):
        results = as_list((PROGRAMS | WITH_A_TEACHER)[name](*args))
        return sum(result.sum() for result in results if result.is_floating_point())

    if name in WITH_A_TEACHER:
        check(with_teacher(summed, deferred_layer()), *readers.inputs(), steps=3)
    else:
        check(on_head(summed), *head_inputs((4, 5), ignored=0), steps=3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("program", [flat_loss, readers.z_loss])
@pytest.mark.usefixtures("as_a_large_head")
def test_dtypes_and_budgets_with_no_upcast(program, budget, dtype):
    check(on_head(program), *head_inputs((4, 64), dtype=dtype), steps=2, budget=budget)


@pytest.mark.parametrize("program", [flat_loss, readers.z_loss, readers.log_probs])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ends_early", [False, True])
def test_autocast(eager_device, program, dtype, ends_early):
    def run(head, hidden, weight, bias, labels):
        with torch.autocast(eager_device, dtype):
            logits = head(hidden, weight, bias)
            if not ends_early:
                return program(logits, labels)
        return program(wide(logits), labels)

    check(run, *head_inputs((4, 64)), steps=2)


def test_functional_reads_the_head_too():
    check(on_head(partial(functional.log_probs, temperature=0.7), wide), *head_inputs((2, 3)))


@pytest.mark.parametrize("name", [each for each in HEADS if each != "detached operands"])
def test_each_spelling_of_a_layer_inside_a_head(name, monkeypatch):
    monkeypatch.setattr(Layer, "forward", staticmethod(HEADS[name]))
    check(on_head(flat_loss, wide), *head_inputs(ROWS))


def test_a_downcast_before_a_cross_entropy():
    check(on_head(flat_loss, lambda z: z if z.dtype is torch.float64 else z.bfloat16().float()), *head_inputs((4, 64)))


@pytest.mark.parametrize("program", [flat_loss, readers.z_loss])
@pytest.mark.parametrize("trained", ["h", "w", "b", "hw", "hwb"])
def test_a_bias_that_is_added_afterwards(program, trained):
    def run(head, hidden, weight, bias, labels):
        return program(head(hidden, weight) + bias.view(1, -1), labels)

    *operands, labels = head_inputs((4, 5))
    operands = [each.requires_grad_(name in trained) for name, each in zip("hwb", operands, strict=True)]
    if trained == "b":
        check(run, *operands, labels, whole="detached")
    else:
        check(run, *operands, labels, steps=2)


@pytest.mark.parametrize("trained", ["h", "w", "b"])
@pytest.mark.parametrize("program", [flat_loss, readers.z_loss])
def test_frozen_operands(program, trained):
    *operands, labels = head_inputs((4, 5))
    check(
        on_head(program, wide), *(x.requires_grad_(n == trained) for n, x in zip("hwb", operands, strict=True)), labels
    )


def test_a_confident_label_that_a_later_reader_asks_for():
    hidden, weight, _, _ = head_inputs((4, 64), 64, dtype=torch.bfloat16)
    hidden = (weight[labels := torch.randint(43, (4, 64))] * 8).detach()
    z = deferred_layer()(hidden, weight).float()
    z.logsumexp(-1)
    expected = at(F.linear(hidden, weight).double().log_softmax(-1), labels)
    assert expected.median() > -1e-3
    torch.testing.assert_close(at(z.log_softmax(-1), labels).double(), expected, rtol=0.1, atol=2e-7)


@pytest.mark.usefixtures("as_a_large_head")
def test_a_plain_sum_of_statistics_takes_three_gemms_once_it_is_known():
    def program(z, y):
        return flat_loss(z, y) + 0.1 * z.logsumexp(-1).mean()

    assert _gemms_of_each_step(program)[1:] == [3, 3]
    check(on_head(program), *head_inputs((4, 5), ignored=0), steps=3)


def test_a_label_out_of_range_gives_no_plausible_number():
    hidden, weight, bias, labels = head_inputs((4, 5), ignored=0)
    labels[1, 2] = 43
    log_probs = deferred_layer()(hidden, weight, bias).log_softmax(-1)
    if not labels.is_cuda:
        with pytest.raises(RuntimeError, match="index 43 is out of bounds"):
            at(log_probs, labels)
        return
    values = at(log_probs, labels)
    (grad_hidden,) = torch.autograd.grad(values.sum(), hidden)
    assert torch.equal(values.isnan(), labels == 43) and torch.equal(grad_hidden.isnan().any(-1), labels == 43)


@pytest.mark.parametrize(
    ("program", "error"),
    [
        (lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()[1:]), ValueError),
        (lambda z, y: flat_loss(z, y, reduction="average"), ValueError),
        (lambda z, y: flat_loss(z, y, label_smoothing=2.0), RuntimeError),
        (lambda z, y: flat_loss(z, y, torch.ones(5)), RuntimeError),
        (lambda z, y: z.view(7, -1), RuntimeError),
        (lambda z, y: z.log_softmax(5), IndexError),
        (lambda z, y: z[9], IndexError),
    ],
)
@pytest.mark.filterwarnings("ignore:thunder_lossfuse")
def test_a_bad_call_raises_eagers_error(program, error):
    *operands, labels = head_inputs((4, 5))
    messages = []
    for head in (F.linear, deferred_layer()):
        with pytest.raises(error) as raised:
            program(head(*operands), labels)
        messages.append(str(raised.value).splitlines()[0])
    assert messages[0] == messages[1] or "is invalid for input" in messages[1]


def _gemms_of_each_step(program, teaches=False):
    """Of the student's size. The teacher is so narrow that its own are rounded away."""
    (hidden, weight, _, labels), head, teacher = head_inputs((4, 5), ignored=0), deferred_layer(), deferred_layer()
    narrow = torch.randn(4, 5, 1), torch.randn(43, 1)

    def loss(hidden, weight):
        return as_list(program(head(hidden, weight), labels, *[teacher(*narrow)] * teaches))[0]

    return [int(gemm_count(partial(step, loss, hidden, weight), 20, weight)) for _ in range(3)]


@pytest.mark.usefixtures("as_a_large_head")
def test_a_cross_entropy_takes_three_gemms():
    assert _gemms_of_each_step(flat_loss) == [3, 3, 3]


@pytest.mark.parametrize("name", [*WITH_LABELS, *WITH_A_TEACHER, "everything"])
@pytest.mark.usefixtures("as_a_large_head")
def test_a_mix_takes_at_most_five_once_it_is_known(name):
    counts = _gemms_of_each_step((WITH_LABELS | WITH_A_TEACHER).get(name, everything), name not in WITH_LABELS)
    assert 2 <= counts[1] == counts[2] <= 5 and counts[0] <= (10 if name == "everything" else 7)


def test_the_guesses_end_with_the_mix():
    (hidden, weight, _, labels), head = head_inputs((4, 5), ignored=0), deferred_layer()

    def gemms(program):
        return gemm_count(lambda: as_list(program(head(hidden, weight), labels))[0].backward(), 20, weight)

    assert [gemms(each) for each in (readers.z_loss, readers.z_loss, flat_loss, flat_loss)] == [7, 4, 4, 3]


def test_a_loss_in_the_model_that_the_loop_does_not_use_stops_preparing():
    def program(z, y):
        flat_loss(z, y)
        return flat_loss(z, y, label_smoothing=0.1)

    assert _gemms_of_each_step(program)[1:] == [4, 4]


@pytest.mark.parametrize("program", [flat_loss, readers.z_loss, readers.clipped_policy])
def test_the_same_gradient_in_each_step_and_in_each_backward_pass(program):
    (*operands, labels), head = head_inputs((4, 64), dtype=torch.bfloat16), deferred_layer()
    losses = [as_list(program(head(*operands).float(), labels))[0] for _ in range(2)]
    first, again = (torch.autograd.grad(losses[0], operands, retain_graph=keeps) for keeps in (True, False))
    later = torch.autograd.grad(as_list(program(head(*operands).float(), labels))[0], operands)
    torch.testing.assert_close([again, torch.autograd.grad(losses[1], operands), later], [first] * 3, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        losses[0].backward()


@pytest.mark.parametrize("program", [flat_loss, readers.z_loss, readers.clipped_policy, smoothed_as_in_trainer])
def test_the_logits_are_never_whole(program):
    (hidden, weight, _, labels), head = head_inputs((8, 64), 8, 2048), deferred_layer(memory_budget=2**19)
    loss = lambda hidden, weight: as_list(program(head(hidden, weight), labels))[0]  # noqa: E731
    step(loss, hidden, weight)
    assert peak_bytes(partial(step, loss, hidden, weight)) < 8 * 64 * 2048 * 4 / 3
