"""Every private name of torch that the package uses. tests/platform/test_internals.py fails when one moves."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

DataDependentOutputError = DataDependentOutputException


def dynamo_settings(most_graphs: int) -> AbstractContextManager[None]:
    """Lets Dynamo compile this many graphs of one function. Floats stay constants, which thunderfx's splitter needs.

    A hook that is registered after a compilation starts a new one, where by default it would never run.
    """
    names = ("recompile_limit", "accumulated_recompile_limit")
    limits = {name: max(most_graphs, getattr(torch._dynamo.config, name)) for name in names}
    return torch._dynamo.config.patch(limits | {"specialize_float": True, "skip_nnmodule_hook_guards": False})


def fsdp_members(model: torch.nn.Module) -> dict[str, Any]:
    """Returns what a class needs to stand for `model` under FSDP2, which finds its state by the module's identity."""
    return {"_get_fsdp_state": lambda self: model._get_fsdp_state()} if hasattr(model, "_get_fsdp_state") else {}  # type: ignore[operator]


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    return torch.nn._reduction.legacy_get_string(size_average, reduce, emit_warning=False)


def is_traced(tensor: Any) -> bool:
    """Whether it is what torch.compile puts in the place of a plain tensor."""
    return type(tensor) in (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)


def is_plain_or_traced(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_traced(tensor)
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is a batch of upstream gradients, as from `is_grads_batched` or `vmap`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def derivatives_are_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def operations_are_observed() -> bool:
    """Whether a tracer or another dispatch mode expects to see every operation."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.compiler.is_compiling() or torch.jit.is_tracing()


def stands_for_plain_tensor(example_value: Any) -> bool:
    """Whether Dynamo's example for a node is a dense tensor of no subclass."""
    return type(example_value) is torch._subclasses.FakeTensor and example_value.layout is torch.strided


def fake_tensor_mode() -> Any:
    return torch._subclasses.FakeTensorMode()


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one to be a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
