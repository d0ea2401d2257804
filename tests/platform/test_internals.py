"""Each private name of Thunder or torch still means what the package takes it to mean."""

import ast
from pathlib import Path

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.extend import OperatorExecutor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from thunder_lossfuse import lossfuse_ex
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder import internals, patches
from thunder_lossfuse._thunder.traces.edits import PassTransform


def while_tracing(observe, **options):
    """The result of `observe`, called from a lookaside."""
    seen, executor = [], OperatorExecutor("observer")
    internals.lookasides(executor)[torch.sin] = lambda x: (seen.append(observe()), ltorch.sin(x))[1]
    thunder.jit(lambda x: torch.sin(x), executors=[executor], **options)(torch.ones(1))
    return seen[0]


def test_tables():
    assert internals.torch_to_thunder[torch.softmax] is internals.stock_softmax
    assert internals.torch_to_thunder[F.cross_entropy] is ltorch.cross_entropy
    assert {ltorch.view, ltorch.reshape, ltorch.contiguous, ltorch.getitem} <= internals.view_symbols
    assert [torch_internals.legacy_reduction(*flags) for flags in [(None, False), (False, None)]] == ["none", "sum"]


@pytest.mark.parametrize("kind", [list, tuple])
def test_transforms_added_while_tracing_run_once_around_the_users(kind):
    runs = []
    first, own, last = (PassTransform(lambda trace, name=name: runs.append(name) or trace) for name in "abc")
    given = kind([own])
    while_tracing(lambda: [patches.surround_transforms(first, last) for _ in range(2)], transforms=given)
    assert runs == ["a", "b", "c"] and given == kind([own])


def test_autocast_state():
    assert while_tracing(lambda: internals.autocast_dtype("cpu") is None)
    with torch.autocast("cpu"):
        assert while_tracing(lambda: internals.autocast_dtype("cpu") is torch.bfloat16)


def test_autocast_can_be_ended():
    def product():
        internals.end_autocast("cpu")
        return ltorch.matmul(ltorch.ones(1, 1), ltorch.ones(1, 1)).dtype

    with torch.autocast("cpu"):
        assert thunder.dtypes.to_torch_dtype(while_tracing(product)) is torch.float32


def test_a_step_draws_no_random_link():
    x, jitted = torch.ones(2, requires_grad=True), thunder.jit(torch.sum, executors=[lossfuse_ex])
    jitted(x)
    with torch.profiler.profile() as profiler:
        jitted(x).backward()
    assert x.grad.tolist() == [1, 1] and "aten::randn" not in {event.name for event in profiler.events()}


def test_dynamo_settings():
    with torch_internals.dynamo_settings(300):
        config = torch._dynamo.config
        assert config.recompile_limit == config.accumulated_recompile_limit == 300 and config.specialize_float


def test_frames():
    assert (__name__, __file__) in [frame[:2] for frame in while_tracing(lambda: list(internals.traced_frames()))]


def test_thunderfx():
    assert internals.thunderfx_backend(thunderfx(torch.sin)).subgraph_infos == []
    thunderfx(lambda x: x.sin(), executors=[lossfuse_ex])(torch.ones(1))
    assert thunder.dynamo.splitter.is_node_supported_by_thunder.__module__ == "thunder.dynamo.utils"
    examples = []

    def backend(graph, inputs):
        examples.extend(node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        return graph

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1))
    assert torch_internals.stands_for_plain_tensor(examples[0]) and not torch_internals.stands_for_plain_tensor(1)


def test_the_parts_of_a_split_graph():
    options = {"dynamic": False, "executors": []}
    assert internals.options_for_torch_compile(options) == {"dynamic": False}
    backend = ThunderCompiler()

    def split_and_run_in_torch(graph, inputs):
        split = backend(graph, inputs)
        (part,) = internals.parts_for_inductor(split)
        internals.leave_uncompiled(part)
        return split

    x = torch.ones(1)
    assert torch.compile(lambda x: torch.sinc(x.sin()), backend=split_and_run_in_torch)(x) == torch.sinc(x.sin())
    (_, jitted), (_, for_inductor) = internals.jitted_parts(*backend.subgraph_infos)
    assert for_inductor is None and "Dead Code" in " ".join(map(internals.pass_that_made, thunder.last_traces(jitted)))


def test_what_functional_asks_of_torch():
    def observe(tensor):
        seen.append(
            (
                torch_internals.is_traced(tensor),
                torch_internals.operations_are_observed([]),
                torch_internals.derivatives_are_transformed(),
            )
        )
        return tensor + 1

    seen, x = [], torch.ones(1, 1, requires_grad=True)
    observe(x)
    make_fx(observe, tracing_mode="fake")(x)
    torch.vmap(observe)(x)
    with forward_ad.dual_level():
        observe(x)
    assert seen == [(False, False, False), (True, True, False), (False, False, True), (False, False, True)]
    assert torch_internals.is_plain_or_traced(x) and not torch_internals.is_plain_or_traced(x.to_sparse())

    result, batched = x + 1, []
    result.register_hook(lambda gradient: batched.append(torch_internals.is_beyond_kernels(gradient)))
    torch.autograd.grad(result, x, torch.ones(1, 1), retain_graph=True)
    torch.autograd.grad(result, x, torch.ones(2, 1, 1), is_grads_batched=True)
    assert batched == [False, True]


def test_what_a_backward_pass_can_ask():
    def observe(gradient):
        seen.append((torch_internals.backward_pass() >= 0, torch_internals.keeps_graph()))
        seen.append(torch_internals.backward_pass_has_inputs())

    seen, x = [], torch.ones(1, requires_grad=True)
    (result := x * 2).register_hook(observe)
    result.backward(retain_graph=True)
    torch.autograd.grad(result, x)
    assert seen == [(True, True), False, (True, False), True] and torch_internals.backward_pass() == -1
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.saved_tensor_hooks() == torch_internals.saved_tensor_hooks() is not None
    assert torch_internals.saved_tensor_hooks() is None


def test_what_the_stand_in_asks_of_operations_and_modules():
    aten, model = torch.ops.aten, torch.nn.Sequential(torch.nn.Tanh())
    assert [torch_internals.writes(each) for each in (aten.add_.Tensor, aten.add.out, aten.add.Tensor)] == [1, 1, 0]
    assert [torch_internals.is_composite(each) for each in (aten.reshape.default, aten.view.default)] == [1, 0]
    assert torch_internals.versions([torch.ones(1).add_(1)]) == [1] and not torch_internals.function_of(None)
    assert torch_internals.child(model, "0") is model[0] and torch_internals.child(model, "1") is None


def test_no_other_module_uses_a_private_name():
    for path in Path(internals.__file__).parents[1].rglob("*.py"):
        nodes = (
            [] if path.name.endswith(("internals.py", "patches.py")) else list(ast.walk(ast.parse(path.read_text())))
        )
        names = [n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") != "self"]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("thunder_lossfuse"):
                names += [*node.module.split("."), *(alias.name for alias in node.names)]
        private = {name for name in names if name.startswith("_") and not name.endswith("__")}
        assert private <= {"_replace", "_fields", "_asdict", "_field_defaults"}, (
            path
        )  # a named tuple's, which are public
