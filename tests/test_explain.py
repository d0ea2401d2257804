import inspect
import re

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler
from torch import nn

from tests import helpers
from tests.helpers import compiled_with_lossfuse, executors, leaf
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
