"""transformers' `Trainer` gives the same losses, metrics and parameters."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from tests.support.deferred import is_fused, qwen, twins
from thunder_lossfuse import explain

pytestmark = pytest.mark.filterwarnings("error:thunder_lossfuse")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trainer_for(request, tmp_path):
    rows = [torch.randint(1, 43, (5 + each % 4,)).tolist() for each in range(16)]
    data = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in rows]

    def padded(batch):
        columns = {name: [torch.tensor(each[name]) for each in batch] for name in batch[0]}
        return {
            name: torch.nn.utils.rnn.pad_sequence(columns[name], True, -100 * (name == "labels")) for name in columns
        }

    def build(model, hooks=None, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        usual = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.5, "optim": "sgd"}
        quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": request.param == "cpu"}
        arguments = transformers.TrainingArguments(tmp_path / str(id(model)), **usual | quiet | settings)
        return transformers.Trainer(model, arguments, padded, data, data, **hooks or {})

    yield build
    AcceleratorState._reset_state(reset_partial_state=True)


def _outcome(trainer, **options):
    trainer.train(**options)
    logged = [[each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each]
    return torch.tensor(logged), torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def _assert_alike(ours, eager, start, tolerance):
    torch.testing.assert_close(ours[0], eager[0], rtol=tolerance, atol=0)
    assert (ours[1] - eager[1]).norm() < tolerance * (eager[1].cpu() - start).norm()


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "gradient_checkpointing": True},
        {"label_smoothing_factor": 0.1, "bf16": True},
        {"bf16": True, "lora": True, "gradient_checkpointing": True},
        {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "label_smoothing_factor": 0.1},
        pytest.param({"fp16": True}, marks=pytest.mark.gpu),
        pytest.param({"fp16": True, "label_smoothing_factor": 0.1}, marks=pytest.mark.gpu),
    ],
    ids=" ".join,
)
def test_training(trainer_for, settings):
    settings, model = dict(settings), qwen(tied=True)
    if settings.pop("lora", False):
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    start, models = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), twins(model)
    tolerance = 0.03 if {"bf16", "fp16"} & {*settings} else 1e-3
    _assert_alike(*(_outcome(trainer_for(each, **settings)) for each in models), start, tolerance)
    assert is_fused(model)


def test_resuming(trainer_for):
    start, (model, eager) = torch.nn.utils.parameters_to_vector((model := qwen()).parameters()).detach(), twins(model)
    (first := trainer_for(model, save_strategy="steps", save_steps=2)).train()
    resumed = twins(qwen())[0]
    outcome = _outcome(trainer_for(resumed), resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-2")
    _assert_alike(outcome, _outcome(trainer_for(eager)), start, 1e-3)
    assert is_fused(resumed)


@pytest.mark.parametrize("reduces", [False, True])
def test_metrics(trainer_for, reduces):
    def metrics(found):
        predictions = found.predictions if reduces else found.predictions.argmax(-1)
        return {"accuracy": (predictions[:, :-1] == found.label_ids[:, 1:]).mean(), "sum": found.predictions.sum()}

    hooks = {
        "compute_metrics": metrics,
        "preprocess_logits_for_metrics": (lambda z, y: z.argmax(-1)) if reduces else None,
    }
    models = twins(qwen())
    ours, eager = (trainer_for(each, hooks).evaluate() for each in models)
    for name in ("eval_loss", "eval_accuracy", "eval_sum"):
        assert ours[name] == pytest.approx(eager[name], rel=1e-5)
    assert is_fused(models[0]) == reduces and "cross_entropy" in explain(models[0])
