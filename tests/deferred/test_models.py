"""Finding the head, and what people do to a model before and after `defer_logits`."""

import copy
import inspect
import io

import pytest
import thunder
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.deferred import CLASSES, NanoGpt, gradients, is_fused, qwen, tokens, twins
from tests.support.heads import flat_loss
from tests.support.helpers import Reversed, compiled_with_lossfuse, extended
from thunder_lossfuse import defer_logits, explain, restore_logits
from thunder_lossfuse._deferred.hooks import deferrals

pytestmark = pytest.mark.usefixtures("eager_device")


def assert_steps_alike(ours, eager, batch=None, **tolerances):
    def step(model):
        torch.manual_seed(0)
        model.zero_grad()
        output = model(**batch)
        (loss := output[1] if isinstance(output, tuple) else output.loss).backward()
        return loss, list(gradients(model).values())

    batch = batch or {"input_ids": tokens(), "labels": tokens()}
    torch.testing.assert_close(step(ours), step(eager), **tolerances)


def test_it_changes_nothing_that_is_saved_and_can_be_undone(tmp_path):
    model, eager = twins(original := qwen())
    assert defer_logits(model) is model is original and type(model) is type(eager) and repr(model) == repr(eager)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert_steps_alike(model, eager)
    assert is_fused(model) and "  1  linear" in explain(model)
    for name, each in (("ours", model), ("eager", eager)):
        each.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("ours", "eager")]
    assert files[0] == files[1]
    assert restore_logits(restore_logits(model)) is model and vars(model.lm_head).keys() == vars(eager.lm_head).keys()
    assert type(model(tokens()).logits) is torch.Tensor


@pytest.mark.parametrize("head", ["2", "module", "1"])
def test_a_head_that_is_named(head):
    model = nn.Sequential(nn.Embedding(CLASSES, 16), nn.Sequential(nn.Linear(16, 64), nn.Linear(64, CLASSES)))
    model.add_module("2", model[1][1])
    defer_logits(defer_logits(model, head=model[1][1] if head == "module" else head))
    flat_loss(model[:2](tokens()), tokens())
    assert is_fused(model) and explain(model).count("linear") == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: defer_logits(nn.Sequential(nn.Linear(2, 2))), ValueError, r'finds no head.*head="output"'),
        (lambda: defer_logits(NanoGpt(), head="output"), ValueError, "has no module 'output'"),
        (lambda: defer_logits(NanoGpt(), head=nn.Linear(2, 2)), ValueError, "has no such Linear"),
        (lambda: defer_logits(NanoGpt(), head=3), TypeError, "head must be a module"),
        (lambda: defer_logits(NanoGpt(), memory_budget=0.5), ValueError, "memory_budget"),
        (lambda: defer_logits(print), TypeError, "takes a torch.nn.Module"),
        (lambda: restore_logits(None), TypeError, "takes a torch.nn.Module"),
        (lambda: explain(defer_logits(NanoGpt())), RuntimeError, "has not been called"),
        (lambda: explain(NanoGpt()), TypeError, "or defer_logits"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def _pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, _pickled])
def test_a_copy_has_a_head_of_its_own(copied):
    model, eager = twins(NanoGpt(tied=False))
    assert_steps_alike(model, eager)
    other = copied(model)
    model.lm_head.weight.data.zero_()
    assert_steps_alike(other, eager)
    assert is_fused(other)
    assert type(restore_logits(other)(tokens())[0]) is torch.Tensor is not type(model(tokens())[0])


def test_a_pickled_model_names_only_what_will_stay():
    torch.save(defer_logits(NanoGpt()), file := io.BytesIO())
    file.seek(0)
    names = {each for each in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "lossfuse" in each}
    assert names == {f"thunder_lossfuse._deferred.hooks.{name}" for name in ("Deferral", "before", "after")}


def test_a_head_that_is_replaced_afterwards():
    models = twins(qwen())
    for each in models:
        torch.manual_seed(0)
        each.resize_token_embeddings(CLASSES + 5, mean_resizing=False)
    assert_steps_alike(*models)
    assert is_fused(models[0])
    models[0].lm_head = nn.Identity()
    assert type(models[0](tokens()).logits) is torch.Tensor and not deferrals(models[0])


class Casting(nn.Linear):
    def forward(self, hidden):
        return hidden.double() @ self.weight.round(decimals=1).double().T / 2


class Opaque(nn.Linear):
    def forward(self, hidden):
        return (hidden.unsqueeze(-2) * self.weight).sum(-1)


class Dequantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.weight = weight.round(decimals=1)
        return F.linear(hidden, ctx.weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


class Quantized(nn.Linear):
    def forward(self, hidden):
        return Dequantized.apply(hidden, self.weight)


def test_hooks_and_a_forward_of_its_own_take_effect():
    (model := NanoGpt()).lm_head = Casting(16, CLASSES, bias=False)
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 3)
    models = twins(model)
    for each in models:
        each.lm_head.register_forward_hook(lambda _, args, logits: 5 * (logits / 5).tanh())
    assert_steps_alike(*models)
    assert "linear, soft cap" in explain(model) and is_fused(model)


@pytest.mark.parametrize(("kind", "reason"), [(Opaque, "does not give its first argument"), (Quantized, "quantised")])
def test_a_head_that_hides_its_product_says_so(kind, reason):
    (model := NanoGpt()).lm_head = kind(16, CLASSES, bias=False)
    with pytest.warns(UserWarning, match=reason):
        assert_steps_alike(*twins(model))


@pytest.mark.parametrize("first", ["defer_logits", "PEFT"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"trainable_token_indices": {"lm_head": [1, 5]}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_peft(settings, first):
    def adapted(model):
        torch.manual_seed(0)
        config = {"target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
        model = peft.get_peft_model(model, peft.LoraConfig(**config))
        for each in model.parameters():  # or a copied head would pass for the original
            each.data += each.requires_grad * torch.randn_like(each) / 10
        return model

    peft = pytest.importorskip("peft")
    eager = adapted(copy.deepcopy(model := qwen()))
    model = adapted(defer_logits(model)) if first == "defer_logits" else defer_logits(adapted(model))
    assert_steps_alike(model, eager)
    assert is_fused(model) and ("adapter" in explain(model)) == ("target_modules" in settings)
    with model.disable_adapter(), eager.disable_adapter():
        batch = tokens()
        torch.testing.assert_close(model(batch, labels=batch).loss, eager(batch, labels=batch).loss)
    assert "cross_entropy" in explain(model)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}, {"num_beams": 2}, {"use_cache": False}])
@pytest.mark.filterwarnings("error:thunder_lossfuse")
def test_generate(options):
    def generated(model):
        torch.manual_seed(0)
        return model.eval().generate(prompt, max_new_tokens=4, pad_token_id=0, **options)

    prompt = tokens()
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=CLASSES, n_layer=1, n_embd=16, n_head=2))
    assert torch.equal(*map(generated, twins(gpt2)))


def test_a_vision_language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=qwen().config, image_token_id=1)
    ids = tokens(2, 10).clamp(min=2).index_fill(1, torch.arange(4), 1)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 1, -100), "pixel_values": torch.randn(2, 3, 8, 8)}
    assert_steps_alike(*(models := twins(transformers.LlavaForConditionalGeneration(config))), batch)
    assert is_fused(models[0])


def test_experts_with_their_balancing_loss():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=CLASSES, num_hidden_layers=1, output_router_logits=True, **sizes)
    assert_steps_alike(*(models := twins(transformers.MixtralForCausalLM(config))))
    assert is_fused(models[0])


def test_barts_bias_of_zeros_under_autocast(eager_device):
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    models = twins(
        transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=CLASSES, d_model=16, **sizes))
    )
    with torch.autocast(eager_device, torch.bfloat16):
        assert_steps_alike(*models, atol=2e-3, rtol=0.05)
        assert is_fused(models[0])
        for each in models:
            each.final_logits_bias.add_(torch.arange(CLASSES))
        assert_steps_alike(*models, atol=2e-3, rtol=0.05)
        assert is_fused(models[0]) and "class vector" in explain(models[0])


def _in_torch_compile(backend):
    return lambda model: torch.compile(model, backend=backend)


@pytest.mark.parametrize(
    ("build", "compiled"),
    [
        (NanoGpt, _in_torch_compile("aot_eager")),
        extended(qwen, _in_torch_compile("aot_eager")),
        (lambda: qwen(layers=0), _in_torch_compile("eager")),
        (NanoGpt, lambda model: compiled_with_lossfuse(model, "thunderfx")),
        extended(qwen, lambda model: compiled_with_lossfuse(model, "thunderfx")),
        pytest.param(NanoGpt, torch.compile, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.filterwarnings("error:thunder_lossfuse")
def test_the_head_stays_fused_in_a_compiled_model(build, compiled):
    model, eager = twins(build())
    step = compiled(model)
    for length in (6, 7):
        batch, results = {"input_ids": tokens(4, length), "labels": tokens(4, length)}, []
        for module, call in ((model, step), (eager, eager)):
            module.zero_grad()
            output = call(**batch)
            loss, logits = output[::-1] if isinstance(output, tuple) else (output.loss, output.logits)
            (loss + logits.logsumexp(-1).mean()).backward()
            results.append((loss, gradients(module)))
        torch.testing.assert_close(*results)
        assert is_fused(model) and "cross_entropy" in explain(model)


@pytest.mark.parametrize("first", ["deferred", "plain"])
def test_two_models_of_one_class_have_their_own_compiled_code(first):
    def backend(graph, _):
        count = sum(node.target is F.linear for node in graph.graph.nodes)
        return lambda *args: (layers.append(count), graph(*args))[1]

    models, batch = dict(zip(("deferred", "plain"), twins(NanoGpt()), strict=True)), (tokens(), tokens())
    for name in sorted(models, key=lambda name: name != first) * 2:
        layers = []
        logits, _ = torch.compile(models[name], backend=backend)(*batch)
        assert (type(logits) is torch.Tensor, layers == [2]) == (name == "plain",) * 2
    assert is_fused(models["deferred"])


def test_a_model_that_has_run_compiled_before_it_is_deferred_or_restored():
    compiled, batch = torch.compile(model := NanoGpt(), backend="eager"), (tokens(), tokens())
    for change in (restore_logits, defer_logits, restore_logits):
        change(model)
        assert (type(compiled(*batch)[0]) is torch.Tensor) == (change is restore_logits)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation(eager_device):
    if eager_device != "cpu":
        pytest.skip("it is for the CPU")
    batch = tokens(), tokens()
    torch.testing.assert_close(*(torch.ao.quantization.quantize_dynamic(each)(*batch) for each in twins(NanoGpt())))


@pytest.mark.filterwarnings("ignore")
def test_other_modules_are_left_alone():
    def builds_a_module(x):
        return nn.Sequential(nn.ReLU())(x)

    defer_logits(NanoGpt())
    assert torch.compile(builds_a_module, backend="eager", fullgraph=True)(-torch.ones(())) == 0
    if hasattr(torch.jit, "script"):
        (scripted := torch.jit.script(nn.Sequential(nn.ReLU()))).add_module("0", new := torch.jit.script(nn.ReLU()))
        assert getattr(scripted, "0") is new


def test_a_whole_step_in_torch_compile():
    def step(model, optimizer):
        logits, loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach(), logits.detach().argmax(-1), model.lm_head.weight.detach().clone()

    batch, models = (tokens(), tokens()), twins(NanoGpt())
    calls = zip((torch.compile(step, backend="eager"), step), models, strict=True)
    torch.testing.assert_close(*(call(model, torch.optim.SGD(model.parameters(), 5.0)) for call, model in calls))
    assert is_fused(models[0])


@pytest.mark.parametrize(
    "loss", [flat_loss, lambda z, y: (z.sin() + y[..., None]).mean(), lambda z, y: flat_loss(Reversed.apply(z), y)]
)
@pytest.mark.parametrize("compiler", ["torch.compile", "thunder.jit"])
@pytest.mark.filterwarnings("ignore:thunder_lossfuse")
def test_logits_that_enter_a_compiled_function_keep_their_history(compiler, loss):
    compiled = torch.compile(loss, backend="aot_eager") if compiler == "torch.compile" else compiled_with_lossfuse(loss)
    (model, eager), ids, labels = twins(NanoGpt()), tokens(), tokens()
    compiled(model(ids)[0], labels).backward()
    loss(eager(ids)[0], labels).backward()
    torch.testing.assert_close(gradients(model), gradients(eager))


def test_tracers_that_need_one_graph():
    (model, eager), batch = twins(NanoGpt()), (tokens(), tokens())
    with pytest.raises(Exception, match="defer_logits needs a graph break at the head"):
        torch.compile(model, backend="eager", fullgraph=True)(*batch)
    for traced in (torch.export.export(model, batch).module(), thunder.jit(model), make_fx(model)(*batch)):
        torch.testing.assert_close(traced(*batch), eager(*batch))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:thunder_lossfuse")
def test_logits_in_a_cuda_graph_follow_each_replay():
    (model, eager), ids, graph = twins(NanoGpt().cuda()), tokens().cuda(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        eager(ids)
        with torch.cuda.graph(graph):
            logits, _ = model(ids)
        for _ in range(2):
            ids.copy_(tokens())
            graph.replay()
            torch.testing.assert_close(logits, eager(ids)[0])
    assert "CUDA graph" in explain(model)
