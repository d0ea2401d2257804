"""TRL's trainers on the model of `stacks`."""

import os

import tokenizers
import torch
import transformers

from tests.support import stacks

WORDS = ["<pad>", "<eos>", *(f"w{each}" for each in range(stacks.CLASSES - 2))]
_GENERATION = {"max_completion_length": 24, "temperature": 0.8}
_OPTIONS = {
    "SFT": {},
    "GRPO": _GENERATION | {"num_generations": 2, "beta": 0.1},
    "Distillation": _GENERATION | {"beta": 0.3},
}


def tokenizer(words=WORDS):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<pad>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>", eos_token="<eos>")


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def save_models(folder):
    for name, width in (("student", 16), ("teacher", 24)):
        stacks.save(stacks.llama(hidden_size=width, pad_token_id=0, eos_token_id=1), os.path.join(folder, name))


def built(name, folder, load=transformers.AutoModelForCausalLM.from_pretrained, **options):
    import datasets
    import trl

    settings = stacks.training_settings(folder) | {"bf16": False, "gradient_checkpointing": False}
    arguments = getattr(trl, f"{name}Config")(**settings | _OPTIONS[name] | options)
    rows = [[WORDS[id + 2] + " " for id in row["input_ids"].tolist()] for row in stacks.dataset(2)]
    columns = {"prompt": ["".join(row[:3]) for row in rows]}
    more = {}
    if name == "SFT":
        columns["completion"] = ["".join(row[3:]) for row in rows]
    elif name == "GRPO":
        more["reward_funcs"] = reward
    else:
        more["teacher_model"] = load(os.path.join(folder, "teacher"))
    model, data = load(os.path.join(folder, "student")), datasets.Dataset.from_dict(columns)
    return getattr(trl, f"{name}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **more
    )


def train(trainer):
    torch.manual_seed(0)
    trainer.train()
    return stacks.logged_losses(trainer)


def forget_state():
    """accelerate and transformers keep one configuration for a process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
