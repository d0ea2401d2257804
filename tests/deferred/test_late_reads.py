"""Logits that are read after their head has changed are eager's, for one copy of the weight."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F

from tests.support.deferred import Layer, NanoGpt, deferred_layer, gradients, is_fused, qwen, tokens, twins
from tests.support.heads import flat_loss, head_inputs, peak_bytes
from tests.support.readers import entropy, token_kl
from thunder_lossfuse import explain

pytestmark = [pytest.mark.usefixtures("eager_device"), pytest.mark.filterwarnings("ignore:thunder_lossfuse")]
READS = {"whole": lambda z: z + 0, "fused": entropy, "a loss": lambda z: F.cross_entropy(z[0], tokens(6) * 0)}


def _by_hand(model):
    with torch.no_grad():
        for each in model.parameters():
            each.sub_(each.grad)


def _through_data(model):
    for each in model.parameters():
        each.data -= each.grad


UPDATES = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 1.0).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1.0, fused=True).step(),
    "by hand": _by_hand,
    "through data": _through_data,
    "another dtype": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("update", UPDATES)
def test_after_an_update(update, read):
    def results(model):
        logits, loss = model(*batch)
        with torch.no_grad():
            unused = model(*batch)[0]
        loss.backward()
        UPDATES[update](model)
        with torch.no_grad():
            return READS[read](logits), READS[read](unused)

    batch = tokens(), tokens()
    torch.testing.assert_close(*map(results, twins(NanoGpt(bias=True))))


def test_after_a_step_with_no_backward_pass_between():
    def result(model):
        model(*batch)[1].backward()
        logits, _ = model(*batch)
        UPDATES["fused AdamW"](model)
        return logits + 0

    batch = tokens(), tokens()
    torch.testing.assert_close(*map(result, twins(NanoGpt())))


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach()[3, 5].add_(1),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[:, 2].zero_(),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_a_change_that_nothing_announces(trained, change, read):
    def results(head):
        own = weight.detach().clone().requires_grad_(trained)
        before = head(hidden, own)
        change(own)
        after = head(hidden, own)
        return READS[read](before), READS[read](after), token_kl(after, before.detach())

    hidden, weight, *_ = head_inputs((4, 6))
    ours, eager = map(results, (deferred_layer(), Layer()))
    torch.testing.assert_close(ours, eager)
    assert eager[2].max() > 1e-4


def test_changed_hidden_states_and_bias():
    hidden, weight, bias, _ = head_inputs((4, 6))
    expected, given = F.linear(hidden, weight, bias), (hidden.detach().clone(), hidden * 1, hidden * 1)
    found = [deferred_layer()(each, weight, bias) for each in given]
    for each in (*given[:2], given[2].data, bias.data):
        each.zero_()
    torch.testing.assert_close([each + 0 for each in found], [expected] * 3)


def test_predictions_that_are_averaged_over_checkpoints():
    def averaged(model):
        with torch.no_grad():
            logits = [model.load_state_dict(each) and model(ids)[0] for each in states]
            return sum(each.softmax(-1) for each in logits) / len(states)

    ids, states = tokens(), [NanoGpt().state_dict() for _ in range(4)]
    torch.testing.assert_close(*map(averaged, twins(NanoGpt())))


@pytest.mark.filterwarnings("ignore")
def test_logits_before_and_after_an_adapter_is_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    (model, eager), ids = twins(peft.get_peft_model(qwen(), config)), tokens()
    with torch.no_grad():
        before = model(ids).logits
        after = model.merge_and_unload()(ids).logits
        torch.testing.assert_close([before + 0, after + 0], [eager(ids).logits] * 2)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("when", ["before the backward pass", "inside it"])
def test_a_teacher_that_follows_its_student(when, through_data):
    @torch.no_grad()
    def follow(student, teacher):
        weight = teacher.lm_head.weight
        (weight.data if through_data else weight).lerp_(student.lm_head.weight, 0.5)

    def results(student, teacher):
        with torch.no_grad():
            target = teacher(ids)[0]
        loss = token_kl(student(ids)[0], target).mean()
        if when == "inside it":
            loss.register_hook(lambda _: follow(student, teacher))
        else:
            follow(student, teacher)
        loss.backward()
        return gradients(student), target.argmax(-1)

    ids, students, teachers = tokens(), twins(NanoGpt()), twins(NanoGpt())
    torch.testing.assert_close(*map(results, students, teachers))
    assert is_fused(students[0]) and is_fused(teachers[0])


def test_an_optimizer_inside_the_backward_pass():
    def result(model):
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(lambda parameter: _by_hand(torch.nn.ParameterList([parameter])))
        logits, loss = model(*batch)
        loss.backward()
        return entropy(logits.detach()), dict(model.named_parameters())

    batch = tokens(), tokens()
    torch.testing.assert_close(*map(result, twins(NanoGpt(tied=False, bias=True))))


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_hidden_states_of_a_frozen_head_go_on_in_place(create_graph):
    def result(head):
        states = hidden.sin()
        loss = flat_loss(head(states, weight.detach()), labels, reduction="none").square().sum()
        states += hidden
        (gradient,) = torch.autograd.grad(loss + states.square().sum(), hidden, create_graph=create_graph)
        return torch.autograd.grad(gradient.square().sum(), hidden) if create_graph else gradient

    hidden, weight, _, labels = head_inputs((4, 6), dtype=torch.float64)
    torch.testing.assert_close(result(deferred_layer()), result(Layer()))


def test_a_parameter_that_changes_inside_one_autocast_block(eager_device):
    """Autocast keeps the first cast, for all layers."""

    def results(head):
        with torch.autocast(eager_device, torch.bfloat16):
            head(hidden)
            for each in head.parameters():
                each.data.neg_()
            stale = head(hidden)
        with torch.autocast(eager_device, torch.bfloat16):
            return stale + 0, head(hidden) + 0

    hidden, (model, eager) = torch.randn(6, 16), twins(NanoGpt(tied=False, bias=True))
    torch.testing.assert_close(results(model.lm_head), results(eager.lm_head))


def test_a_weight_that_holds_nan_has_not_changed():
    hidden, weight, *_ = head_inputs((4, 6))
    weight.data[0, 0] = torch.nan
    torch.testing.assert_close(deferred_layer()(hidden, weight) + 0, F.linear(hidden, weight), equal_nan=True)


def held_bytes(run):
    """Of the tensors that are alive afterwards, and were not before. `run` must keep its results."""

    def storages():
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta)
        return {each.untyped_storage() for each in tensors}

    before = storages()
    run()
    return sum(each.nbytes() for each in storages() - before)


def test_a_step_holds_no_copy_of_the_weight_once_it_has_ended():
    (model, _), batch, losses = twins(NanoGpt()), (tokens(), tokens()), []

    def train():
        losses.append(model(*batch)[1])
        losses[-1].backward()

    train()
    assert held_bytes(train) < model.lm_head.weight.nbytes / 2


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_many_small_calls_share_one_copy(eager_device, autocast, is_frozen):
    def train(head):
        with torch.autocast(eager_device, torch.bfloat16, autocast):
            losses = [F.cross_entropy(head(rows, weight), own) for rows, own in zip(hidden, labels, strict=True)]
        torch.autograd.grad(sum(losses), [hidden] if is_frozen else [hidden, weight])

    (hidden, weight, _, labels), head = head_inputs((50, 4), 128, 4000, ignored=0), deferred_layer()
    weight.requires_grad_(not is_frozen)
    assert peak_bytes(lambda: train(head)) < (1.5 if is_frozen else 4.5) * weight.nbytes
    assert is_fused(head)


PIECES = {
    "of the logits": lambda z: z[:, -1, :10].detach().clone(),
    "after a cap": lambda z: (3 * (z.double() / 3).tanh())[1:, 2:4, 5:50:3].detach().transpose(0, 2).contiguous(),
    "one logit": lambda z: z.detach()[2, 1, 7].clone(),
    "across two rows": lambda z: z.detach().view(-1)[500:520].clone(),
    "of a softmax": lambda z: z.softmax(-1)[0, :, 3].detach().clone(),
}


@pytest.mark.parametrize("name", PIECES)
def test_pieces_that_are_kept_hold_no_copy_for_each_step(name):
    def train(head):
        own, kept = copy.deepcopy(weight), []
        for _ in range(12):
            flat_loss(logits := head(hidden, own), labels).backward()
            kept.append(PIECES[name](logits))
            own.data -= own.grad
            own.grad = None
        return kept

    (hidden, weight, _, labels), head, found = head_inputs((4, 6), 64, 512), deferred_layer(), []
    assert held_bytes(lambda: found.extend(train(head))) < 2.5 * weight.nbytes
    assert is_fused(head) == (name not in ("across two rows", "of a softmax"))
    torch.testing.assert_close([each + 0 for each in found], train(Layer()), rtol=1e-3, atol=1e-3)


def test_a_large_operand_that_changes_before_its_product_is_read():
    def results(head):
        terms = head(hidden.detach(), weight.detach()).log_softmax(-1) * (changed := probabilities.clone())
        changed.data.zero_()
        return terms.sum(-1), terms + 1

    (hidden, weight, *_), probabilities = head_inputs((4, 6)), torch.rand(4, 6, 43)
    torch.testing.assert_close(results(deferred_layer()), results(Layer()))


@pytest.mark.parametrize("rows", [2, 16])
@pytest.mark.parametrize("changes", [False, True])
def test_logits_that_are_collected_hold_no_more_than_they_do_in_eager(eager_device, rows, changes):
    def collect(head):
        own = weight.detach().clone()
        with torch.no_grad(), torch.autocast(eager_device, torch.bfloat16):
            return [head(hidden, own.neg_() if changes else own) for _ in range(20)]

    (hidden, weight, *_), found = head_inputs((rows,), 16, 512), []
    logit_bytes, copy_bytes = 20 * rows * 512 * 2, weight.nbytes // 2
    assert held_bytes(lambda: found.extend(collect(deferred_layer()))) < logit_bytes * changes + 3 * copy_bytes
    torch.testing.assert_close(torch.cat(found), torch.cat(collect(Layer())))


def test_a_view_that_autograd_has_given_up_on_fails_no_later_call():
    (hidden, weight, *_), head, views = head_inputs((2,), 16, 512), deferred_layer(), []
    for _ in range(5):
        logits = head(hidden, weight)
        views.append(logits.unbind()[0])
        logits.div_(2).logsumexp(-1).sum().backward()
        weight.data.neg_()
    assert "logsumexp" in explain(head)


def test_calls_that_await_their_backward_pass_stay_fused(eager_device):
    (hidden, weight, *_), student, teacher = head_inputs((2,), 16, 512), deferred_layer(), deferred_layer()
    with torch.autocast(eager_device, torch.bfloat16):
        losses = [token_kl(student(hidden, weight), teacher(hidden.detach(), -weight.detach())) for _ in range(4)]
    sum(losses).sum().backward()
    assert is_fused(student) and is_fused(teacher)
