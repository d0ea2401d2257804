"""`thunderfx`, with remedies for two of its faults that Hugging Face models meet on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.fx
from thunder.core import prims
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject

from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.huggingface.attention import with_attention_in_torch
from thunder_lossfuse._thunder.traces.edits import PassTransform
from thunder_lossfuse._thunder.traces.sites import walk


def compiled(function: Callable[..., Any], **options: Any) -> ThunderFXCompiledObject:
    for_torch = internals.options_for_torch_compile(options)
    backend = _Compiler(**{name: value for name, value in options.items() if name not in for_torch})
    return ThunderFXCompiledObject(backend, torch.compile(function, backend=backend, **for_torch))


def _keep_full_precision(trace: TraceCtx) -> TraceCtx:
    """Thunder's later passes would apply the caller's autocast where the model turns it off, as for rotary angles."""
    operations = (inner for bsym in trace.bound_symbols for inner in walk(bsym))
    products = [each.output for each in operations if each.sym in (prims.matmul, prims.linear)]
    for device_type in {each.device.type for each in products if torch_dtype(each) is torch.float32}:
        internals.end_autocast(device_type)  # its casts are in the trace by now
    return trace


class _Compiler(ThunderCompiler):
    """Gives Inductor's checkpoints eager's strides, which nvFuser need not keep and attention kernels rely on."""

    def __init__(self, transforms: Sequence[Transform] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._transforms = (
            *(transforms or ()),
            PassTransform(with_attention_in_torch),
            PassTransform(_keep_full_precision),
        )

    def __call__(self, gm: torch.fx.GraphModule, sample_args: list[Any], **compile_options: Any) -> Any:
        # A new list, since thunderfx appends a transform that is right for this graph only.
        self.thunder_options["transforms"] = list(self._transforms)
        split = super().__call__(gm, sample_args, **compile_options)
        for part in internals.parts_for_inductor(split):
            inputs = part.graph.find_nodes(op="placeholder")
            if any(chosen := [_is_contiguous_input_of_a_checkpoint(node) for node in inputs]):
                part.register_forward_pre_hook(partial(_made_contiguous, chosen))
        return split


def _is_contiguous_input_of_a_checkpoint(node: torch.fx.Node) -> bool:
    """A checkpoint never writes to its input, so a copy will do."""
    example = node.meta.get("example_value")
    only_checkpoints = all(user.target is torch.ops.higher_order.tag_activation_checkpoint for user in node.users)
    return only_checkpoints and isinstance(example, torch.Tensor) and example.is_contiguous()


def _made_contiguous(chosen: list[bool], module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arg.contiguous() if is_chosen else arg for arg, is_chosen in zip(args, chosen, strict=True))
