"""`python -m thunder_lossfuse MODEL`: compares a step of a transformers model on random tokens."""

import sys
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from thunder_lossfuse._compare.comparison import compared

_ON_GPU, _ON_CPU = (4, 1024), (1, 256)  # the batch and the length, by default


class _Unusable(Exception):
    """Its message is one line for the user."""


def run(name: str, batch: int | None, length: int | None) -> int:
    """Returns the exit status."""
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    try:
        config, loader = _found(name)
        usual = _ON_GPU if on_gpu else _ON_CPU
        shape = batch or usual[0], _length(config.get_text_config(), length, usual[1])
        model = _loaded(name, partial(loader.from_pretrained, dtype=dtype)).to(device).train()
    except (_Unusable, torch.OutOfMemoryError) as error:
        print(f"thunder_lossfuse: {_first_line(error)}", file=sys.stderr)
        return 1
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, shape, device=device)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, whose times say nothing of a GPU's"
    print(f"A step of {name} on {shape[0]} × {shape[1]} random tokens, in {dtype} on {where}:\n", flush=True)
    progress = partial(tqdm, unit="step", leave=False)
    print(compared(model, lambda: model(input_ids=tokens, labels=tokens).loss, None, progress))
    return 0


def _found(name: str) -> tuple[Any, Any]:
    """Returns the model's configuration, and the class that loads it with a head over its vocabulary."""
    try:
        import transformers
    except ImportError as error:
        raise _Unusable("a MODEL needs transformers. Install it with: pip install transformers") from error
    config = _loaded(name, transformers.AutoConfig.from_pretrained)
    loaders = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModelForMaskedLM),
    ]
    if getattr(config, "is_encoder_decoder", False):
        loaders = [(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM)]
    elif not getattr(config, "is_decoder", False):  # an encoder such as BERT has a causal class too
        loaders.reverse()
    for mapping, loader in loaders:
        if type(config) in mapping:
            return config, loader
    raise _Unusable(f"{name} is no language model, but a {config.model_type}. Use thunder_lossfuse.compare in Python")


def _loaded(name: str, load: Any) -> Any:
    try:
        return load(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _Unusable(f"{name!r} is no model in a folder or on the Hugging Face Hub: {_first_line(error)}") from error


def _length(config: Any, asked: int | None, usual: int) -> int:
    """RoBERTa's positions start at 2, and it has two more than it takes."""
    positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
    most = positions - 2 * ("roberta" in config.model_type)
    if asked and asked > most:
        raise _Unusable(f"--length is {asked}, but this model takes at most {most} tokens")
    return asked or min(usual, most)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
