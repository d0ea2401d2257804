"""`loss_only` with mixtures of experts, adapters, later changes to the model, and the trainers."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from tests.support.helpers import extended
from tests.thunder.huggingface.test_loss_only import (
    DECODER,
    DEVICES,
    MODELS,
    Output,
    batch,
    is_fused,
    loss_and_gradient,
    on,
)
from thunder_lossfuse import loss_only
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.report import COMPILED_ATTRIBUTE

pytestmark = pytest.mark.usefixtures("quick_inductor")

ROUTED = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
MIXTURES = {
    "Mixtral": lambda **more: transformers.MixtralConfig(**ROUTED, num_local_experts=4, **more),
    "Qwen3-MoE": lambda **more: transformers.Qwen3MoeConfig(
        **ROUTED, num_experts=4, moe_intermediate_size=32, norm_topk_prob=True, **more
    ),
}


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_trains_alike(wrapper, model, inputs):
    torch.testing.assert_close(
        loss_and_gradient(wrapper, inputs), loss_and_gradient(model, inputs), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    ("device", "name", "experts", "checkpoints"),
    [
        ("cpu", "Qwen3-MoE", None, False),
        extended("cpu", "Mixtral", "eager", False),
        *(extended("cpu", name, "grouped_mm", False) for name in MIXTURES),
        extended("cpu", "Qwen3-MoE", "batched_mm", True),
        *(pytest.param("cuda", name, None, False, marks=pytest.mark.gpu) for name in MIXTURES),
        pytest.param("cuda", "Qwen3-MoE", "eager", False, marks=pytest.mark.gpu),
    ],
)
def test_a_mixture_of_experts(device, name, experts, checkpoints):
    config = MIXTURES[name](**{"experts_implementation": experts} if experts else {})
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    assert_trains_alike(wrapper := loss_only(model), model, on(device, batch()))
    assert is_fused(wrapper)


def test_a_balancing_loss_that_breaks_the_graph_after_the_head(monkeypatch):
    """Without a mask, that of transformers 5.17 does so by itself, at a `bincount`."""
    modeling = transformers.models.mixtral.modeling_mixtral
    monkeypatch.setattr(modeling, "load_balancing_loss_func", torch.compiler.disable(modeling.load_balancing_loss_func))
    model = transformers.AutoModelForCausalLM.from_config(MIXTURES["Mixtral"]()).train()
    assert_trains_alike(wrapper := loss_only(model), model, batch())
    assert is_fused(wrapper)


@torch.library.custom_op("lossfuse_tests::reads_values", mutates_args=())
def reads_values(x: torch.Tensor) -> torch.Tensor:
    """As the experts of transformers in fp32, whose backward pass reads their sizes on the host."""
    return x * 2


reads_values.register_fake(torch.empty_like)
reads_values.register_autograd(lambda ctx, upstream: upstream * (upstream.sum() * 0 + 2).item())


class Small(torch.nn.Linear):
    """It compiles much sooner than a model from transformers."""

    def __init__(self):
        super().__init__(8, 11)
        self.body, self.loss_function = torch.nn.Tanh(), F.cross_entropy

    def forward(self, hidden, labels=None):
        logits = F.linear(self.body(hidden), self.weight, self.bias)
        return Output(loss=None if labels is None else self.loss_function(logits, labels), logits=logits)


def small_batch(rows=6):
    return {"hidden": torch.randn(rows, 8), "labels": torch.randint(11, (rows,))}


def test_a_part_that_inductor_cannot_compile_runs_in_eager(monkeypatch):
    monkeypatch.undo()  # the real Inductor
    model = Small()
    model.body.forward = lambda hidden: reads_values(hidden + model.weight[0])
    with pytest.warns(UserWarning, match="thunder_lossfuse: .* runs in eager, as it reads the values"):
        assert_trains_alike(wrapper := loss_only(model), model, small_batch())
    assert is_fused(wrapper)


def test_later_changes_to_the_model_take_effect():
    model, inputs, seen = Small(), small_batch(), []
    wrapper = loss_only(model)

    def assert_changed():
        assert_trains_alike(wrapper, model, inputs)
        seen.append(wrapper(**inputs).loss.item())
        assert len(set(seen)) == len(seen) and is_fused(wrapper)

    assert_changed()
    model.loss_function = lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.5)
    assert_changed()
    hook = model.body.register_forward_hook(lambda module, args, output: output * 3)
    assert_changed()
    model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"hidden": -named["hidden"]}), with_kwargs=True
    )
    assert_changed()
    hook.remove()
    assert_changed()


def test_a_loss_function_that_is_set_on_a_transformers_model():
    model, inputs = MODELS["Llama"](), batch()
    wrapper = loss_only(model)
    model.loss_function = lambda logits, labels, **_: 2 * F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    assert_trains_alike(wrapper, model, inputs)
    assert is_fused(wrapper)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outer", ["loss_only", extended("peft")])
def test_lora_with_checkpoints(device, outer):
    peft = pytest.importorskip("peft")
    config, inputs = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), on(device, batch())

    def trained(inner, around):
        torch.manual_seed(0)
        model = MODELS["Llama"]().to(device).train()
        model.gradient_checkpointing_enable()
        adapted = around(peft.get_peft_model(base := inner(model), copy.deepcopy(config)))
        (loss := adapted(**inputs).loss).backward()
        return adapted, base, [loss, *(each.grad for each in adapted.parameters() if each.requires_grad)]

    steps = (loss_only, lambda model: model)
    adapted, base, actual = trained(*(steps[::-1] if outer == "loss_only" else steps))
    torch.testing.assert_close(actual, trained(steps[1], steps[1])[2], rtol=1e-3, atol=1e-6)
    assert is_fused(adapted if outer == "loss_only" else base)
    assert adapted(inputs["input_ids"]).logits is not None and "forward" not in vars(base)


def test_the_trainer_gets_logits_where_it_needs_them(tmp_path):
    model, inputs = Small(), small_batch(8)
    data = [{name: each[row] for name, each in inputs.items()} for row in range(8)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    wrapper = loss_only(model)

    def results(model):
        def metrics(predicted):
            return {"accuracy": (predicted.predictions.argmax(-1) == predicted.label_ids).mean()}

        trainer = transformers.Trainer(model, arguments, eval_dataset=data, compute_metrics=metrics)
        return trainer.predict(data).predictions, trainer.evaluate()["eval_accuracy"]

    torch.testing.assert_close(results(wrapper), results(model), rtol=0, atol=0)
    assert not internals.thunderfx_backend(getattr(wrapper, COMPILED_ATTRIBUTE)).subgraph_infos
    losses = [transformers.Trainer(each, arguments).evaluate(data)["eval_loss"] for each in (wrapper, model)]
    assert losses[0] == pytest.approx(losses[1]) and is_fused(wrapper)


def test_accelerates_unwrapped_model_is_compiled():
    model, accelerator = Small(), Accelerator(mixed_precision="bf16", cpu=True)
    wrapper = accelerator.unwrap_model(accelerator.prepare(loss_only(model)), keep_fp32_wrapper=False)
    assert_trains_alike(wrapper, model, small_batch())
    assert is_fused(wrapper)


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if str(each.message).startswith("thunder_lossfuse:")]


class NanoGPT(Small):
    def forward(self, idx, targets=None):
        output = super().forward(idx, targets)
        return output.logits, output.loss


def test_a_model_that_runs_uncompiled_says_so_once():
    inputs = small_batch()
    wrapper = loss_only(NanoGPT())
    (message,) = warnings_of(lambda: [wrapper(*inputs.values()) for _ in range(2)])
    assert "NanoGPT uncompiled: its forward has no `labels`" in message and "thunder.jit(" in message

    wrapper = loss_only(Small())
    assert not warnings_of(lambda: (torch.no_grad()(wrapper)(inputs["hidden"]), wrapper.eval()(inputs["hidden"])))
    (message,) = warnings_of(lambda: [wrapper.train()(inputs["hidden"]) for _ in range(2)])
    assert "trains without `labels`" in message


def test_logits_that_come_first_are_not_taken_for_the_loss():
    class LogitsFirst(NanoGPT):
        def forward(self, hidden, labels):
            return super().forward(hidden, labels)

    with pytest.raises(TypeError, match="LogitsFirst returns no loss"):
        loss_only(LogitsFirst())(**small_batch())


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_trl_trainer_warns_and_trains_as_without(tmp_path, has_adapter):
    trl, datasets, tokenizers, peft = map(pytest.importorskip, ("trl", "datasets", "tokenizers", "peft"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = datasets.Dataset.from_dict({"input_ids": batch()["input_ids"].tolist()})
    model, losses = MODELS["Llama"](), []
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if has_adapter else model

    def train(model):
        arguments = trl.SFTConfig(tmp_path, max_steps=2, use_cpu=True, bf16=False, save_strategy="no")
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        losses.append(trainer.train().training_loss)

    train(copy.deepcopy(model))
    (message,) = warnings_of(lambda: train(loss_only(model)))
    assert "TRL's trainers compute the head" in message and losses[0] == losses[1]
