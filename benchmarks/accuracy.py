"""The gradients' errors against float64, on the hidden states and heads of pretrained models with real text."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks import texts
from benchmarks.stored import Figures
from thunder_lossfuse import explain, functional

WORKLOADS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "DistilGPT2": "distilbert/distilgpt2",
    "BERT-base": "google-bert/bert-base-uncased",
}
CONTENDERS = ("eager", "lossfuse", "lossfuse, fp8")
TOKENS, _LENGTH, _MASKED_EVERY = 12288, 512, 6
_FOLDER = Path(__file__).parent / "pretrained"
_ADAMS_EPSILON = 1e-8


@torch.no_grad()
def operands(name: str) -> list[Tensor | None]:
    """Returns the hidden states, the weight, the bias and the labels. The first call downloads and runs the model."""
    if not (path := _FOLDER / f"{name}.pt").exists():
        tokenizer, is_masked = transformers.AutoTokenizer.from_pretrained(WORKLOADS[name]), "BERT" in name
        kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        model, states = kind.from_pretrained(WORKLOADS[name], dtype=torch.float32).eval(), []
        (head := model.get_output_embeddings()).register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
        tokens = torch.tensor(tokenizer(texts.reference_manual(), add_special_tokens=False).input_ids[: TOKENS + 1])
        hidden = torch.empty(TOKENS, head.in_features, dtype=torch.bfloat16)
        for own, part in zip(hidden.split(_LENGTH), tokens[:-1].split(_LENGTH), strict=True):
            for turn in range(_MASKED_EVERY if is_masked else 1):  # each token is masked once
                chosen = torch.arange(_LENGTH) % _MASKED_EVERY == turn if is_masked else slice(None)
                model(part.masked_fill(chosen, tokenizer.mask_token_id)[None] if is_masked else part[None])
                own[chosen] = states.pop()[chosen].bfloat16()
        parameters = [own if own is None else own.bfloat16() for own in (head.weight, head.bias)]
        _FOLDER.mkdir(exist_ok=True)
        torch.save([hidden, *parameters, (tokens[:-1] if is_masked else tokens[1:]).clone()], path)
    return torch.load(path, map_location="cuda" if torch.cuda.is_available() else None)


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    return ((name, _errors(*operands(name))) for name in names)


def _errors(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Figures | None:
    def gradients(linear: object, dtype: torch.dtype) -> Sequence[Tensor]:
        leaves = [own.to(dtype, copy=True).requires_grad_() for own in (hidden, weight)]
        logits = linear(*leaves, None if bias is None else bias.to(dtype))
        return torch.autograd.grad(
            F.cross_entropy(logits if dtype is torch.float64 else logits.float(), labels), leaves
        )

    layers = F.linear, functional.deferred_linear, partial(functional.deferred_linear, grad_precision="fp8")
    exact, figures = gradients(F.linear, torch.float64), {}
    for contender, linear in zip(CONTENDERS, layers, strict=True):
        grads = gradients(linear, torch.bfloat16)
        of_hidden, of_weight = (grad - right for grad, right in zip(grads, exact, strict=True))
        figures[contender] = {
            "hidden": (of_hidden.norm() / exact[0].norm()).item(),
            "weight": (of_weight.norm() / exact[1].norm()).item(),
            "median_row": (of_weight.norm(dim=1) / exact[1].norm(dim=1)).nanmedian().item(),
            "lost_rows": (~grads[1].any(1) & (exact[1].abs().amax(1) > _ADAMS_EPSILON)).sum().item(),
        }
    report = explain(functional.deferred_linear)
    return figures if "tail is in fp8" in report and "whole" not in report else print(report)
