import inspect
import re

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler
from torch import nn

from tests.support import helpers
from tests.support.helpers import compiled_with_lossfuse, executors, leaf
from thunder_lossfuse import explain


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, x, y, teacher):
        for _ in range(3):
            teacher = teacher.softmax(0)
        hard = self.criterion(x.float().view(-1, 5), y)
        return hard + F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def arguments():
    return leaf(2, 2, 5, dtype=torch.bfloat16), torch.randint(5, (4,)), torch.randn(2, 2, 5, dtype=torch.bfloat16)


def rows(table):
    return [re.split(r" {2,}", line.strip()) for line in table.splitlines()[2:]]


def test_the_table(device, separate_readers, via):
    compiled = compiled_with_lossfuse(Student(), via)
    compiled(*arguments())
    first = inspect.getsourcelines(Student.forward)[1]
    # Left to choose, the executor keeps losses that read the same logits together in nvFuser.
    backend = "Triton" if helpers.BACKEND == "triton" else "nvFuser" if device == "cuda" else "torch"
    assert rows(explain(compiled)) == [
        ["softmax", f"test_explain.py:{first + 2}", "3", "-", backend],
        ["cross_entropy", f"test_explain.py:{first + 3}", "1", "upcast, view", backend],
        ["kl_div", f"test_explain.py:{first + 4}", "1", "log_softmax, softmax", backend],
    ]


def test_a_thunder_compiler_backend():
    backend = ThunderCompiler(executors=executors())
    torch.compile(Student(), backend=backend)(*arguments())
    assert [row[0] for row in rows(explain(backend))] == ["softmax", "cross_entropy"]


def test_the_traces_name_our_operations(device):
    compiled = compiled_with_lossfuse(Student())
    compiled(*arguments())
    assert "lossfuse_cross_entropy(" in str(thunder.last_traces(compiled)[0])
    assert "# lossfuse: cross_entropy, " in str(thunder.last_traces(compiled)[-1])
    assert "# lossfuse: cross_entropy backward, " in str(thunder.last_backward_traces(compiled)[-1])


def test_the_executor_left_out():
    compiled = thunder.jit(lambda x, y: F.cross_entropy(x, y))
    compiled(torch.randn(2, 3), torch.tensor([0, 1]))
    ((loss, source, *_, note),) = rows(explain(compiled))
    assert (loss, note) == ("cross_entropy", "fallback: lossfuse_ex is not in the executor list")
    assert source.startswith("test_explain.py:")


def test_a_loss_sent_to_inductor():
    backend = ThunderCompiler()

    def split_only(graph, inputs):
        backend(graph, inputs)
        return graph

    torch.compile(lambda x: F.kl_div(x, x, reduction="sum"), backend=split_only)(torch.rand(2, 3))
    ((loss, _, _, _, runner, note),) = rows(explain(backend))
    assert (loss, runner) == ("kl_div", "Inductor") and "thunderfx sent" in note


def test_a_loss_inside_a_custom_autograd_function():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x)
            return F.cross_entropy(x, y, label_smoothing=0.3)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    compiled, x, y = compiled_with_lossfuse(lambda x, y: Custom.apply(x, y)), leaf(2, 3), torch.tensor([1, -100])
    loss = compiled(x, y)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, x)), (Custom.apply(x, y), x))
    assert rows(explain(compiled)) == [
        ["cross_entropy", "unknown", "1", "-", "unknown", "in a custom autograd function"]
    ]


def test_no_loss():
    compiled = compiled_with_lossfuse(torch.sin)
    compiled(torch.ones(2))
    assert explain(compiled).startswith("No loss")


def test_misuse(via):
    with pytest.raises(TypeError, match="not a Student"):
        explain(Student())
    with pytest.raises(RuntimeError, match="Call the compiled function"):
        explain(compiled_with_lossfuse(Student(), via))


def _three_parts(z, teacher):
    log_q, log_p = z.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.stack((log_q, log_p, log_p)).logsumexp(0)
    return sum(F.kl_div(mixture, each, reduction="sum", log_target=True) for each in (log_q, log_p))


def _least_likely(z, teacher):
    worst, _ = teacher.topk(2, largest=False)
    return -(worst.softmax(-1) * z[:, 1::2].log_softmax(-1)).sum()


WHOLE_HEADS = {
    "a mixture of three": (_three_parts, ["log_softmax is read whole, by stack, kl_div"] * 2),
    "a mixture": (
        lambda z, teacher: ((z.softmax(-1) + teacher.softmax(-1)).log() * z.softmax(-1)).sum(),
        ["softmax is read whole, by add"] * 2,
    ),
    "the least likely": (_least_likely, ["topk stands between", "a slice has a step"]),
    "returned probabilities": (lambda z, teacher: z.softmax(-1), ["whole, by the caller"]),
    "given probabilities": (lambda z, teacher: F.cross_entropy(z, torch.ones_like(z) / 5), ["no plain softmax"]),
    "classes first": (lambda z, teacher: z.logsumexp(0).sum(), ["with the classes last"]),
}


@pytest.mark.usefixtures("quick_inductor")
@pytest.mark.parametrize("name", WHOLE_HEADS)
def test_each_head_that_stays_whole_has_a_reason(name, via):
    loss, reasons = WHOLE_HEADS[name]

    def fn(hidden, student, teacher):
        return loss(F.linear(hidden, student), F.linear(hidden, teacher))

    compiled = compiled_with_lossfuse(fn, via)
    helpers.assert_matches_eager(compiled, fn, torch.randn(4, 3), leaf(5, 3), torch.randn(5, 3), scale=10)
    notes = [note for row in rows(explain(compiled)) for note in row[-1].split("; ") * int(row[2])]
    for reason in reasons:
        found = next((note for note in notes if note.startswith("linear stays separate: ") and reason in note), None)
        assert found, explain(compiled)
        notes.remove(found)


def test_attention_is_no_head():
    def fn(x, w):
        states = F.linear(x, w)
        return (states @ states.mT / 2).softmax(-1) @ states

    compiled = compiled_with_lossfuse(fn)
    compiled(leaf(2, 4, 3), leaf(3, 3))
    assert [row[0] for row in rows(explain(compiled))] == ["softmax"] and "separate" not in explain(compiled)


def test_a_head_in_another_graph_has_a_reason():
    def fn(hidden, weight):
        logits = F.linear(hidden, weight)
        torch._dynamo.graph_break()
        return logits.topk(2)[0].log_softmax(-1).exp().square().sum()

    compiled = compiled_with_lossfuse(fn, "thunderfx")
    compiled(leaf(4, 3), leaf(5, 3))
    assert "the logits are made outside this graph" in explain(compiled)
