"""Runs one of TRL's functions and ours on tiny tensors, since a release may change what an argument means."""

import importlib
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import leaves
from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._trl.heads import OUTPUTS

Results = Sequence[Tensor | None]
_TOKENS, _WIDTH, _CLASSES = 5, 8, 16
_TOLERANCE = 0.01  # of the largest element; TRL may multiply in TF32


def _head(seed: int, prefix: str = "") -> dict[str, Tensor]:
    """In eighths, so that the logits are exact. The program's random state is left alone."""
    generator = torch.Generator("cpu").manual_seed(seed)
    shapes = {"hidden": (_TOKENS, _WIDTH), "weight": (_CLASSES, _WIDTH), "bias": (_CLASSES,)}
    drawn = {name: torch.randint(-8, 9, shape, generator=generator, device="cpu") for name, shape in shapes.items()}
    return {prefix + name: value.float() / 8 for name, value in drawn.items()}


def log_prob_calls() -> list[dict[str, Any]]:
    targets = torch.arange(_TOKENS, device="cpu") * 3
    ids = torch.stack([targets, (targets + 1) % 13, (targets + 1) % 13, (targets + 5) % 13, targets * 0 - 1], 1)
    plain = _head(0) | {"targets": targets, "temperature": 0.7, "chunk_size": 8, "outputs": OUTPUTS}
    scaled = plain | {"final_logit_softcapping": 2.0, "logit_scale": 1.5, "vocab_size": 13}
    return [plain, scaled, scaled | {"support_ids": ids, "score_ids": ids[:, 2:]}]


def divergence_calls() -> list[dict[str, Any]]:
    heads = _head(0, "student_") | _head(1, "teacher_") | {"temperature": 0.7, "vocab_size": 13}
    scales = {"student_logit_scale": 1.5, "teacher_logit_scale": 0.75}
    caps = {"student_final_logit_softcapping": 2.0, "teacher_final_logit_softcapping": 3.0}
    return [heads | scales | caps | {"beta": beta} for beta in (0.0, 0.3, 1.0)]


def results_and_gradients(
    function: Callable[..., Results], call: dict[str, Any], known: Collection[str], device: torch.device
) -> tuple[Results, Results]:
    """Leaves out the arguments that are not `known`. It may run in any context, such as a checkpoint's."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch_internals.unseen_by_checkpoints(),
    ):
        given = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value for name, value in call.items()
        }
        for tensor in leaves(Tensor, given.values()) if "deepspeed" in sys.modules else ():
            tensor.ds_status = _gathered()  # type: ignore[attr-defined]
        student = [tensor.requires_grad_() for tensor in list(given.values())[:3]]
        results = function(**{name: value for name, value in given.items() if name in known})
        total = sum(result.sin().sum() for result in results if result is not None and result.requires_grad)
        return results, torch.autograd.grad(total, student)  # type: ignore[arg-type]


def _gathered() -> object:
    """Under ZeRO-3, TRL asks each weight whether it must gather it."""
    return importlib.import_module("deepspeed.runtime.zero.partition_parameters").ZeroParamStatus.AVAILABLE


def are_alike(ours: Results, theirs: Results) -> bool:
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if (ours.shape, ours.dtype, ours.requires_grad) != (theirs.shape, theirs.dtype, theirs.requires_grad):
        return False
    ours, theirs = (tensor.detach().cpu().double() for tensor in (ours, theirs))
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
