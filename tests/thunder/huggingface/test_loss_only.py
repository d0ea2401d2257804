"""Unedited Hugging Face models through `loss_only`."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from transformers.modeling_outputs import MaskedLMOutput as Output

from tests.support.heads import flat_loss
from tests.support.helpers import assert_as_accurate, chunked_calls, extended
from tests.thunder.huggingface.test_models import TEXTS
from thunder_lossfuse import explain, loss_only, lossfuse_ex
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.huggingface.returns import returning_only_the_loss
from thunder_lossfuse._thunder.report import COMPILED_ATTRIBUTE

pytestmark = pytest.mark.usefixtures("quick_inductor")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CLASSES = 203
SIZES = {"vocab_size": CLASSES, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 1}
T5 = {"d_kv": 32, "d_ff": 64, "decoder_start_token_id": 0}
MODELS = {
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=64)),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "Qwen2": lambda: transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**DECODER, tie_word_embeddings=True)),
    "Gemma-2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**DECODER, head_dim=32, final_logit_softcapping=0.5)
    ),
    "T5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=CLASSES, **T5, d_model=64, num_layers=1, num_heads=2)
    ),
}
CASES = [(name, precision) for name in MODELS for precision in ("bf16", "autocast")]
BY_DEFAULT = ("BERT", "autocast"), ("Gemma-2", "bf16"), ("T5", "autocast")  # other tests compile the rest


def batch(rows=4, length=16):
    tokens = torch.randint(3, CLASSES, (rows, length))
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
    labels = tokens.where(mask & (torch.rand(rows, length) < 0.7), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def is_fused(wrapper):
    is_separate = re.search(r"cross_entropy .*separate", explain(wrapper))
    return bool(chunked_calls(getattr(wrapper, COMPILED_ATTRIBUTE))) and not is_separate


def loss_and_gradient(model, inputs, autocast=None):
    with torch.autocast(inputs["labels"].device.type, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss, torch.cat([each.flatten() for each in gradients])


def ours_eager_and_exact(wrapper, model, inputs, autocast):
    """The losses, and the gradients. Eager's error is the tolerance, so a plan of cuDNN must not have spoilt it."""
    eager, exact = loss_and_gradient(model, inputs, autocast), loss_and_gradient(copy.deepcopy(model).double(), inputs)
    assert (eager[1] - exact[1]).norm() < 0.1 * exact[1].norm()  # T5's rounding gives half of that
    return tuple(zip(loss_and_gradient(wrapper, inputs, autocast), eager, exact, strict=True))


def on(device, inputs):
    return {name: each.to(device) for name, each in inputs.items()}


@pytest.mark.parametrize(
    ("device", "name", "precision"),
    [
        *((pytest.param if case in BY_DEFAULT else extended)("cpu", *case) for case in CASES),
        *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in CASES),
    ],
)
def test_each_family_is_fused_and_as_accurate_as_eager(device, name, precision):
    model, inputs = MODELS[name]().to(device).eval(), on(device, batch())
    model, autocast = (model.bfloat16(), None) if precision == "bf16" else (model, torch.bfloat16)
    wrapper = loss_only(model)
    losses, gradients = ours_eager_and_exact(wrapper, model, inputs, autocast)
    assert losses[0].dtype == losses[1].dtype
    assert losses[0].item() == pytest.approx(losses[2].item(), rel=5e-3 if losses[0].dtype is torch.bfloat16 else 2e-3)
    assert_as_accurate(*gradients, resolution=0.0, norm=2)
    assert is_fused(wrapper)


@pytest.mark.parametrize("device", DEVICES)
def test_checkpointed_layers_a_token_count_and_new_lengths(device):
    model = MODELS["Llama"]().to(device).train()
    model.gradient_checkpointing_enable()
    wrapper, graphs = loss_only(model), []
    for length, count in ((16, 70), (16, 33), (9, 20)):
        inputs = on(device, batch(length=length)) | {"num_items_in_batch": count}
        torch.testing.assert_close(
            loss_and_gradient(wrapper, inputs), loss_and_gradient(model, inputs), rtol=1e-3, atol=1e-6
        )
        graphs.append(len(internals.thunderfx_backend(getattr(wrapper, COMPILED_ATTRIBUTE)).subgraph_infos))
    assert is_fused(wrapper) and graphs[0] == graphs[1] < graphs[2]


@pytest.mark.gpu
def test_checkpointed_layers_under_autocast():
    model, inputs = MODELS["Llama"]().cuda().train(), on("cuda", batch())
    model.gradient_checkpointing_enable()
    wrapper = loss_only(model)
    assert_as_accurate(*ours_eager_and_exact(wrapper, model, inputs, torch.bfloat16)[1], resolution=0.0, norm=2)
    assert is_fused(wrapper)


@pytest.mark.parametrize("device", DEVICES)
def test_a_product_with_autocast_turned_off_stays_in_fp32(device):
    class Rotary(torch.nn.Linear):
        def forward(self, positions, labels):
            with torch.autocast(device, enabled=False):
                return Output(loss=((positions @ self.weight).cos() * labels).sum())

    model, inputs = Rotary(8, 8, bias=False).to(device), {"positions": 1000 * torch.rand(4, 8), "labels": torch.rand(8)}
    results = [loss_and_gradient(each, on(device, inputs), torch.bfloat16) for each in (loss_only(model), model)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=0.5)  # of gradients near 1000, which bf16 angles scramble


@pytest.mark.parametrize("device", DEVICES)
def test_symbolic_sizes_compile_once(device):
    model = MODELS["Qwen2"]().to(device).eval()
    wrapper, compiled = loss_only(model, dynamic=True, cache="symbolic values", executors=[lossfuse_ex, "sdpa"]), []
    for length in (16, 9, 30):
        inputs = on(device, batch(length=length))
        torch.testing.assert_close(
            loss_and_gradient(wrapper, inputs), loss_and_gradient(model, inputs), rtol=1e-3, atol=1e-6
        )
        compiled.append(getattr(wrapper, COMPILED_ATTRIBUTE).last_traces)
    assert is_fused(wrapper) and compiled[0] == compiled[-1]


def test_dynamos_automatic_dynamic_shapes():
    class Head(torch.nn.Linear):
        def forward(self, hidden, labels):
            logits = torch.nn.functional.linear(hidden, self.weight, self.bias)
            return Output(loss=flat_loss(logits, labels), logits=logits)

    model = Head(8, 11)
    wrapper = loss_only(model, dynamic=None)
    for length in (4, 5, 6):
        inputs = {"hidden": torch.randn(2, length, 8), "labels": torch.randint(11, (2, length))}
        torch.testing.assert_close(loss_and_gradient(wrapper, inputs), loss_and_gradient(model, inputs))
    assert is_fused(wrapper)


def test_a_model_that_breaks_the_graph():
    """In training, OPT draws a number for its layer drop."""
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**SIZES, ffn_dim=64, dropout=0.0)).train()
    wrapper, inputs = loss_only(model), batch()
    torch.testing.assert_close(loss_and_gradient(wrapper, inputs), loss_and_gradient(model, inputs))
    assert is_fused(wrapper)


def test_an_output_that_forward_reads_keeps_its_logits():
    def reads(loss, logits):
        output = Output(loss=loss, logits=logits)
        return Output(loss=output.logits.sum(), logits=logits)

    def returns(loss, logits):
        return Output(loss=loss, logits=logits)

    loss, logits = torch.ones(()), torch.ones(3)
    assert returning_only_the_loss(reads)(loss, logits).loss == 3
    assert list(returning_only_the_loss(returns)(loss, logits)) == ["loss"] and returns(loss, logits).logits is logits


def test_the_wrapper_shares_the_model_and_leaves_it_as_it_is():
    model = MODELS["GPT-2"]().eval()
    prompt, attributes = torch.tensor([[5, 6, 7]]), dict(vars(model))
    expected = model.generate(prompt, max_new_tokens=5)
    wrapper = loss_only(model)
    assert vars(model) == attributes and list(wrapper.state_dict()) == list(model.state_dict())
    assert all(ours is theirs for ours, theirs in zip(wrapper.parameters(), model.parameters(), strict=True))
    assert all(torch.equal(each.generate(prompt, max_new_tokens=5), expected) for each in (model, wrapper))
    assert model(prompt, labels=prompt).logits.shape == wrapper(prompt).logits.shape == (1, 3, CLASSES)
    assert wrapper.train().training and model.training and not model.eval().training and not wrapper.training

    copied = copy.deepcopy(wrapper)
    assert copied.lm_head.weight is not model.lm_head.weight and torch.equal(
        copied.lm_head.weight, model.lm_head.weight
    )
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(wrapper)


def test_what_loss_only_refuses():
    with pytest.raises(TypeError, match="not a function"):
        loss_only(lambda: None)
    with pytest.raises(TypeError, match="result of loss_only already"):
        loss_only(loss_only(MODELS["Llama"]()))
    with pytest.raises(TypeError, match="Tanh returns no loss"):
        loss_only(Tanh())(labels=torch.ones(2))


class Tanh(torch.nn.Module):
    def forward(self, labels):
        return labels.tanh()


@pytest.mark.usefixtures("quick_inductor")
@pytest.mark.parametrize(("device", "bf16"), [("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)])
def test_the_trainer(tmp_path, device, bf16):
    """The batches hold different numbers of labels, so only `num_items_in_batch` gives eager's curve."""
    rows = batch(rows=16)
    data = [{name: each[row] for name, each in rows.items()} | {"unused": "column"} for row in range(16)]

    def train(model):
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=device == "cpu",
            bf16=bf16,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.save_model()
        curve = [step[name] for step in trainer.state.log_history[:4] for name in ("loss", "grad_norm")]
        return [*curve, trainer.evaluate()["eval_loss"]]

    model = MODELS["Qwen2"]()
    expected, wrapper = train(copy.deepcopy(model)), loss_only(model)
    assert train(wrapper) == pytest.approx(expected, rel=2e-2 if bf16 else 1e-3) and is_fused(wrapper)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.extended
def test_fine_tuning_distilgpt2_follows_eagers_loss_curve():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()  # no dropout
    inputs = dict(tokenizer(TEXTS, padding=True, pad_to_multiple_of=16, return_tensors="pt"))
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)

    def train(model):
        optimizer, curve = torch.optim.AdamW(model.parameters(), lr=5e-5), []
        for _ in range(6):
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
        return curve

    expected, wrapper = train(copy.deepcopy(model)), loss_only(model)
    assert expected[0] < 5 and expected[-1] < expected[0] - 1
    assert train(wrapper) == pytest.approx(expected, rel=1e-3) and is_fused(wrapper)


@pytest.mark.usefixtures("quick_inductor")
@pytest.mark.parametrize("mode", [torch.no_grad, extended(torch.inference_mode)])
def test_evaluation(mode):
    model, inputs = MODELS["Llama"]().eval(), batch()
    wrapper = loss_only(model)
    with mode():
        torch.testing.assert_close(wrapper(**inputs).loss, model(**inputs).loss)
    assert is_fused(wrapper)


class Attention(torch.nn.Linear):
    """Its loss is linear in `value`, for any dropout mask."""

    def forward(self, value, mask, labels):
        logits = torch.nn.functional.linear(labels, self.weight)
        attended = torch.nn.functional.scaled_dot_product_attention(logits, logits, value, mask, dropout_p=0.5)
        merged, factors = (each.transpose(1, 2).flatten(2) for each in (attended, labels))
        return Output(loss=(merged * factors).float().sum())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("again", ["second backward", "offloaded"])
def test_attention_runs_in_torch_and_keeps_its_dropout_mask(device, again):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = Attention(64, 64, device=device, dtype=dtype)
    value, labels = torch.randn(2, 2, 3, 32, 64, device=device, dtype=dtype)
    mask = torch.ones(2, 1, 32, 32, dtype=torch.bool, device=device).tril()
    mask[0, :, :, :5] = False  # left padding: the first tokens attend to nothing
    wrapper, results = loss_only(model), []
    wrapper(value.requires_grad_(), mask, labels)
    for each in (wrapper, model):
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(
            torch.clone if again == "offloaded" else torch.detach, torch.detach
        ):
            loss = each(value, mask, labels).loss
        gradients = [torch.autograd.grad(loss, (value, model.weight), retain_graph=True) for _ in range(2)]
        results.append((*gradients, torch.rand(4, device=device)))
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05 if device == "cuda" else 1e-5)
    assert "lossfuse_eager_call(" in str(getattr(wrapper, COMPILED_ATTRIBUTE).last_traces[-1])
