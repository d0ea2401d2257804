"""TRL's own trainers give the same losses, metrics and parameters on our head as on theirs."""

import copy

import pytest
import torch
import transformers

from tests.support.deferred import CLASSES, qwen
from tests.support.trainers import reward, tokenizer
from thunder_lossfuse import explain, patch_trl

datasets, trl, peft = map(pytest.importorskip, ("datasets", "trl", "peft"))

WORDS = ["<pad>", "<eos>", *(f"w{each}" for each in range(CLASSES - 2))]
GENERATION = {"max_completion_length": 5}
SAMPLING = GENERATION | {"num_generations": 2, "beta": 0.1, "temperature": 0.8}


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    patch_trl(False)


def texts(least, most):
    lengths = torch.randint(least, most + 1, (12,)).tolist()
    return ["".join(f"{WORDS[id]} " for id in torch.randint(2, CLASSES, (length,))) for length in lengths]


def model():
    return qwen(initializer_range=0.5, pad_token_id=0, eos_token_id=1)


def saved(path):
    """Some trainers load their reference model by its name."""
    model().save_pretrained(path)
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def with_a_reference(columns):
    return lambda policy: (columns(), {"ref_model": copy.deepcopy(policy)})


def completions(_):
    return {"prompt": texts(1, 3), "completion": texts(2, 6)}, {}


def policy_gradient(_):
    return {"prompt": texts(1, 3)}, {"reward_funcs": reward}


def padded(policy):
    """The head has more classes than the texts."""
    policy.resize_token_embeddings(CLASSES + 5, mean_resizing=False)
    policy.config.unpadded_vocab_size = CLASSES
    return completions(policy)


def with_lora(policy):
    return completions(policy)[0], {"peft_config": peft.LoraConfig(r=2, init_lora_weights=False)}


def distillation(_):
    return {"prompt": texts(1, 3)}, {"teacher_model": qwen(initializer_range=0.5, hidden_size=24)}


preferences = with_a_reference(lambda: {"prompt": texts(1, 3), "chosen": texts(2, 5), "rejected": texts(2, 5)})
ratings = with_a_reference(lambda: {"prompt": texts(1, 3), "completion": texts(2, 5), "label": [True, False] * 6})
CASES = {
    "SFT": ("SFT", completions, {}),
    "SFT with LoRA": ("SFT", with_lora, {"gradient_accumulation_steps": 2}),
    "SFT with a padded head": ("SFT", padded, {}),
    "DPO": ("DPO", preferences, {}),
    "KTO": ("KTO", ratings, {}),
    "GRPO": ("GRPO", policy_gradient, SAMPLING | {"entropy_coef": 0.1}),
    "RLOO": ("RLOO", policy_gradient, SAMPLING),
    "distillation": ("Distillation", distillation, GENERATION | {"beta": 0.3, "temperature": 0.8}),
}


def trained(case, path, device):
    name, data, options = CASES[case]
    torch.manual_seed(0)
    policy = saved(path / "model")
    columns, more = data(policy)
    args = getattr(trl, f"{name}Config")(
        output_dir=path,
        max_steps=3,
        logging_steps=1,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.1,
        bf16=False,
        use_cpu=device == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    dataset = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, f"{name}Trainer")(
        policy, args=args, train_dataset=dataset, processing_class=tokenizer(WORDS), **more
    )
    before = [each.detach().clone() for each in trainer.model.parameters()]
    trainer.train()
    logs = [{key: value for key, value in each.items() if "time" not in key} for each in trainer.state.log_history[:-1]]
    return trainer, logs, [each.detach() - old for each, old in zip(trainer.model.parameters(), before, strict=True)]


on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
def test_sft(device, tmp_path):
    """It is in the short set, which has the oldest TRL."""
    assert_trains_alike("SFT", device, tmp_path)


@on_each_device
@pytest.mark.parametrize("case", [each for each in CASES if each != "SFT"])
def test_another_trainer(case, device, tmp_path):
    assert_trains_alike(case, device, tmp_path)


def assert_trains_alike(case, device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("accelerate keeps one device for a process")
    trainer, expected_logs, expected_updates = trained(case, tmp_path, device)
    assert "its own head" in explain(trainer)
    assert patch_trl()
    trainer, logs, updates = trained(case, tmp_path, device)
    assert "linear" in explain(trainer) and "fallback" not in explain(trainer)
    assert "logits spared" in explain(trainer)
    assert len(logs) == 3 and max(each.abs().max() for each in expected_updates) > 1e-3
    torch.testing.assert_close(logs, expected_logs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(updates, expected_updates, rtol=1e-3, atol=2e-6)
