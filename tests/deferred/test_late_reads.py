"""Logits that are read after their head has changed are eager's, or an error."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.deferred import NanoGpt, deferred_layer, is_fused, tokens, twins
from tests.support.heads import head_inputs, peak_bytes
from tests.support.readers import entropy, token_kl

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
        lambda weight: weight.data[7].zero_(),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_a_change_that_nothing_announces_is_an_error(trained, change, read):
    hidden, weight, *_ = head_inputs((4, 6))
    logits = deferred_layer()(hidden, weight.requires_grad_(trained))
    change(weight)
    with pytest.raises(RuntimeError, match="the head's weight changed after the call"):
        READS[read](logits)


def test_changed_hidden_states():
    hidden, weight, bias, _ = head_inputs((4, 6))
    expected, buffer, states = F.linear(hidden, weight, bias), hidden.detach().clone(), hidden * 1
    from_buffer, from_states = (deferred_layer()(each, weight, bias) for each in (buffer, states))
    for each in (buffer, states, bias.data):
        each.zero_()
    torch.testing.assert_close(from_buffer + 0, expected)
    with pytest.raises(RuntimeError, match="the head's input changed"):
        from_states + 0


def test_a_weight_that_holds_nan_has_not_changed():
    hidden, weight, *_ = head_inputs((4, 6))
    weight.data[0, 0] = torch.nan
    torch.testing.assert_close(deferred_layer()(hidden, weight) + 0, F.linear(hidden, weight), equal_nan=True)


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_the_weight_is_copied_once_and_only_for_logits_that_are_kept(kept):
    (model, _), batch = twins(NanoGpt()), (tokens(), tokens())
    model(*batch)[1].backward()
    outputs, optimizer = [model(*batch)[0] for _ in range(kept)], torch.optim.SGD(model.parameters(), 1.0)
    assert peak_bytes(lambda: (optimizer.step(), torch.ones(1))) // model.lm_head.weight.nbytes == bool(outputs)
    assert is_fused(model)


def test_a_large_operand_that_changes_before_its_product_is_read():
    hidden, weight, *_ = head_inputs((4, 6))
    terms = deferred_layer()(hidden, weight).log_softmax(-1) * (probabilities := torch.rand(4, 6, 43))
    probabilities.zero_()
    for read in (lambda: terms.sum(-1), lambda: terms + 1):
        with pytest.raises(RuntimeError, match="a tensor that is combined with the logits changed"):
            read()


@pytest.mark.parametrize("rows", [2, 16])
def test_logits_that_are_collected_hold_no_copy_of_the_weight_that_is_larger_than_they_are(eager_device, rows):
    (hidden, weight, *_), head, collected = head_inputs((rows,), 16, 512), deferred_layer(), []

    def collect():
        with torch.no_grad(), torch.autocast(eager_device, torch.bfloat16):
            collected.extend(head(hidden, weight) for _ in range(20))

    assert (peak_bytes(collect) < 10 * weight.numel() * 2) == (rows < 16)
    torch.testing.assert_close(torch.cat(collected), F.linear(hidden.bfloat16(), weight.bfloat16()).repeat(20, 1))


def test_calls_that_await_their_backward_pass_stay_fused(eager_device):
    (hidden, weight, *_), student, teacher = head_inputs((2,), 16, 512), deferred_layer(), deferred_layer()
    with torch.autocast(eager_device, torch.bfloat16):
        losses = [token_kl(student(hidden, weight), teacher(hidden.detach(), -weight.detach())) for _ in range(4)]
    sum(losses).sum().backward()
    assert is_fused(student) and is_fused(teacher)
