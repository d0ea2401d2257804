"""Logits that became whole in one step cost no more than eager's in the next, until their cause has gone."""

import gc
import io
import re
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.deferred import Halved, Layer, deferred_layer, is_fused
from tests.support.heads import flat_loss, gemm_count, head_inputs, peak_bytes, step, wait_for_autograd
from thunder_lossfuse import explain

pytestmark = [pytest.mark.usefixtures("eager_device"), pytest.mark.filterwarnings("ignore:thunder_lossfuse")]


def _read_in_a_hook(z):
    def hook(grad):
        grad.norm()  # the cause

    z.register_hook(hook)


CAUSES = {
    "std reads": lambda z: z.float()[:, 1:].detach().std(),  # the cause
    "reduce_ex reads": lambda z: torch.save(z, io.BytesIO()),  # the cause
    "a hook reads": _read_in_a_hook,
    "asks for their gradient": lambda z: z.retain_grad(),  # the cause
    "sin reads": lambda z: Halved.apply(z, torch.sin),
}


def _program(cause, head, hidden, weight, labels):
    loss = flat_loss(logits := head(hidden, weight), labels)
    cause(logits)
    return loss


def _inputs():
    hidden, weight, _, labels = head_inputs((8, 32), classes=1000, ignored=0)
    return hidden, weight, labels


@pytest.mark.parametrize("reason", CAUSES)
def test_the_next_steps_are_eagers(reason):
    args, head = _inputs(), deferred_layer()
    ours, eager = (partial(step, partial(_program, CAUSES[reason], each), *args) for each in (head, Layer()))
    torch.testing.assert_close(ours(), eager())
    for _ in range(3):
        assert gemm_count(ours, 8 * 32, args[1]) == 3
        assert peak_bytes(ours) <= peak_bytes(eager)
        torch.testing.assert_close(ours(), eager(), rtol=0, atol=0)
    (line,) = re.findall(rf"logits +(\S+) .*in an earlier step, as .*{reason}", explain(head))
    with open(__file__) as source:
        assert reason == "sin reads" or "# the cause" in source.readlines()[int(line.split(":")[1]) - 1]


@pytest.mark.parametrize("reason", CAUSES)
def test_one_step_without_the_cause_brings_the_fused_head_back(reason):
    args, head, fused = _inputs(), deferred_layer(), []
    for has_cause in (False, True, True, False, False, False, True, False, False):
        step(partial(_program, CAUSES[reason] if has_cause else id, head), *args)
        fused.append(is_fused(head))
    assert fused == [True, False, False, False, True, True, False, False, True]


def test_a_cause_that_no_line_shows_is_tried_again_ever_more_seldom():
    def program(head, hidden, weight, labels):
        return flat_loss(logits := head(hidden, weight), labels) + flat_loss(logits + offsets, labels)

    (hidden, weight, _, labels), head, offsets, tried = head_inputs(), deferred_layer(), torch.randn(24, 43), []
    for count in range(150):
        step(partial(program, head), hidden, weight, labels)
        tried += [count] * ("cross_entropy" in explain(head))
    assert tried == [0, 17, 146]


def test_a_step_with_several_calls_and_an_evaluation_are_counted_apart():
    def program(head, hidden, weight, labels):
        both = head(hidden, weight), head(hidden * 2, weight)
        return flat_loss(both[0], labels) + both[1].std()

    (hidden, weight, _, labels), head = head_inputs(), deferred_layer()
    for count in range(4):
        step(partial(program, head), hidden, weight, labels)
        assert ("cross_entropy" in explain(head)) == (count == 0)
        with torch.no_grad():
            flat_loss(head(hidden, weight), labels)
        assert is_fused(head)


@pytest.mark.parametrize("reason", CAUSES)
def test_nothing_waits_for_the_garbage_collector(reason):
    def program(hidden, weight, labels):
        loss = flat_loss(logits := head(hidden, weight), labels)
        CAUSES[reason](logits)
        held.append(weakref.ref(logits))
        return loss

    args, head, held = _inputs(), deferred_layer(), []
    gc.disable()
    try:
        for _ in range(3):
            held += map(weakref.ref, step(program, *args))
            wait_for_autograd()
            assert all(each() is None for each in held)
    finally:
        gc.enable()


def test_under_torch_compile():
    args, head = _inputs(), deferred_layer()
    program = partial(_program, CAUSES["std reads"])
    compiled = torch.compile(lambda *given: program(head, *given), backend="aot_eager")
    for _ in range(3):
        torch.testing.assert_close(step(compiled, *args), step(partial(program, Layer()), *args))
    assert "in an earlier step" in explain(head)


def test_a_small_piece_is_no_setback():
    (hidden, weight, labels), head = _inputs(), deferred_layer()
    for _ in range(3):
        flat_loss(logits := head(hidden, weight), labels).backward()
        piece, logits = logits[0, -1, :5].clone(), None
        torch.testing.assert_close(piece, weight[:5] @ hidden[0, -1])
        assert "cross_entropy" in explain(head)


def test_a_student_recovers_with_its_teacher():
    labels, *operands = readers.inputs()
    student, teacher = deferred_layer(), deferred_layer()
    for count in range(20):
        with torch.no_grad():
            target = teacher(*operands[3:])
            _ = count == 0 and target.std()
        loss = readers.reverse_kl(student(*operands[:3]), labels, target)
        loss.backward()
        torch.testing.assert_close(loss, readers.reverse_kl(F.linear(*operands[:3]), labels, F.linear(*operands[3:])))
    assert is_fused(student) and is_fused(teacher)
