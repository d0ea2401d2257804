"""Every private name of torch that the package uses. tests/platform/test_internals.py fails when one moves."""

import importlib
import inspect
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

DataDependentOutputError = DataDependentOutputException
DispatchMode = _python_dispatch.TorchDispatchMode
_NO_DATA = "Cannot access data pointer of deferred logits. Pass logits.as_subclass(torch.Tensor), which computes them"
_CHUNKED_LOSSES = [f"torch_nn::_linear_cross_entropy_batch_chunked{end}" for end in ("", "_no_reduction")]
_TRACED = frozenset((torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor))
_ENGINES = tuple(f"torch.distributed.{name}." for name in ("fsdp", "pipelining", "tensor.parallel"))
_library = torch.library.Library("aten", "IMPL")
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def fp8_mm(first: torch.Tensor, second: torch.Tensor, one: torch.Tensor, out: torch.Tensor) -> None:
    """The public `F.scaled_mm` takes no `out`. `one` is the scale of both factors."""
    torch._scaled_mm(first, second, one, one, out_dtype=out.dtype, out=out)


def dynamo_settings(most_graphs: int) -> AbstractContextManager[None]:
    """Lets Dynamo compile this many graphs of one function. Floats stay constants, which thunderfx's splitter needs.

    A hook that is registered after a compilation starts a new one, where by default it would never run.
    """
    names = ("recompile_limit", "accumulated_recompile_limit")
    limits = {name: max(most_graphs, getattr(torch._dynamo.config, name)) for name in names}
    return torch._dynamo.config.patch(limits | {"specialize_float": True, "skip_nnmodule_hook_guards": False})


@torch.compiler.assume_constant_result
def is_compiling_one_graph() -> bool:
    """Whether Dynamo, which runs this, traces for an export or for Thunder."""
    backend = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None):
        backend = inner
    return torch.compiler.is_exporting() or any(
        kind.__module__.startswith("thunder.") for kind in type(backend).__mro__
    )


def fsdp_members(model: torch.nn.Module) -> dict[str, Any]:
    """Returns what a class needs to stand for `model` under FSDP2, which finds its state by the module's identity."""
    return {"_get_fsdp_state": lambda self: model._get_fsdp_state()} if hasattr(model, "_get_fsdp_state") else {}  # type: ignore[operator]


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    return torch.nn._reduction.legacy_get_string(size_average, reduce, emit_warning=False)


def chunked_loss_arguments(operator: Any, args: Sequence[Any]) -> dict[str, Any] | None:
    """Names the arguments, if it is one of the operators behind `F.linear_cross_entropy`."""
    is_chunked = isinstance(operator, torch._ops.OpOverload) and operator.name() in _CHUNKED_LOSSES
    return (
        dict(zip([argument.name for argument in operator._schema.arguments], args, strict=False))
        if is_chunked
        else None
    )


def is_traced(tensor: object) -> bool:
    """Whether it is what torch.compile puts in the place of a plain tensor."""
    return type(tensor) in _TRACED


def is_plain_or_traced(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or type(tensor) in _TRACED
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def is_beyond_kernels(grad_output: torch.Tensor) -> bool:
    """Whether its backward pass has `create_graph=True`, or it is a batch, as from `is_grads_batched` or `vmap`."""
    functorch, has_graph = torch._C._functorch, torch.is_grad_enabled()
    return has_graph or functorch.is_legacy_batchedtensor(grad_output) or functorch.is_batchedtensor(grad_output)


def derivatives_are_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def operations_are_observed(tensors: Iterable[object]) -> bool:
    """Whether a tracer or another dispatch mode expects to see every operation on these tensors."""
    has_mode = torch._C._len_torch_dispatch_stack() > 0 or torch.compiler.is_compiling() or torch.jit.is_tracing()
    return has_mode or not _TRACED.isdisjoint(map(type, tensors))


def is_real(value: object) -> bool:
    """Whether it is a tensor that no tracer records. Thunder's proxies would pass `isinstance`."""
    if not issubclass(type(value), torch.Tensor) or type(value) in _TRACED:
        return False
    has_proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return not has_proxy_mode and torch._C._get_tracing_state() is None


def stands_for_plain_tensor(example_value: object) -> bool:
    """Whether Dynamo's example for a node is a dense tensor of no subclass."""
    return type(example_value) is torch._subclasses.FakeTensor and example_value.layout is torch.strided


def fake_tensor_mode() -> Any:
    return torch._subclasses.FakeTensorMode()


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one to be a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_autocast = torch._C._DisableAutocast
without_subclass_dispatch = torch._C._DisableTorchDispatch
no_subclass_function: Any = torch._C._disabled_torch_function_impl
function_modes = torch.overrides._get_current_function_mode_stack
# The number of the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id
# Those that are active, as inside a checkpoint, or None.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
# DeepSpeed's ZeRO-3 replaces `F.linear` for the whole process.
linear = torch._C._nn.linear
assert_on_device = torch._assert_async
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def store_of(name: str) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(process_group(name))


def all_gather(group: Any, output: torch.Tensor, input: torch.Tensor) -> None:
    """The public function for one output tensor has changed its name."""
    group._allgather_base(output, input).wait()


def take_dtensor_fields_from(kind: type, ordinary: Callable[[Any], Any]) -> None:
    """Has a subclass of DTensor answer for its shard and its placements with those of an `ordinary` one."""
    for name in ("_local_tensor", "_spec"):
        setattr(kind, name, property(lambda tensor, name=name: getattr(ordinary(tensor), name)))  # type: ignore[misc]


def local_tensor(dtensor: Any) -> torch.Tensor:
    """As `to_local`, after any collective that is still making it."""
    local = dtensor.to_local()
    return local if is_plain_or_traced(local) else local.clone()


def shard_memory(dtensor: Any) -> torch.UntypedStorage:
    return dtensor._local_tensor.untyped_storage()


def is_in_checkpoint() -> bool:
    """Whether the saved-tensor hooks are those of a checkpoint, which runs its code again. Others move tensors."""
    pack = (saved_tensor_hooks() or [None])[0]
    name = f"{getattr(pack, '__module__', '')} {getattr(pack, '__qualname__', '')}".lower()
    return any(word in name for word in ("checkpoint", "remat", "recompute"))


def is_offloading() -> bool:
    """Whether there are saved-tensor hooks, and they are no checkpoint's."""
    return saved_tensor_hooks() is not None and not is_in_checkpoint()


def after_backward_pass(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def callers_line() -> str:
    """The innermost line outside torch and this package. torch's distributed engines count as callers."""
    frame = inspect.currentframe()
    while frame and (name := frame.f_globals.get("__name__", "")).partition(".")[0] in ("torch", "thunder_lossfuse"):
        if name.startswith(_ENGINES):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"


def backward_pass_has_inputs() -> bool:
    """Whether it was asked for the gradients of chosen tensors, as by `autograd.grad`."""
    return not torch.autograd._is_checkpoint_valid()


@cache
def let_compiled_autograd_add_none() -> None:
    """Older releases give two gradients of a tensor to `torch.add`, also if a custom function has returned None."""
    compiled_autograd: Any = importlib.import_module("torch._dynamo.compiled_autograd")
    if hasattr(compiled_autograd, "_accumulate_gradients"):
        return
    stock = compiled_autograd.AutogradCompilerInstance.accumulate

    def accumulate(tracer: Any, first: object, second: object) -> Any:
        result = stock(tracer, first, second)
        tracer.to_proxy(result).node.target = _add_gradients
        return result

    compiled_autograd.AutogradCompilerInstance.accumulate = accumulate


def _add_gradients(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    return second if first is None else first if second is None else first + second


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Takes it from any place in the stack, as other hooks may have entered modes since."""
    later = []
    while (top := torch.overrides._pop_mode()) is not mode:
        later.append(top)
    for other in reversed(later):
        torch.overrides._push_mode(other)


def unseen_by_checkpoints() -> AbstractContextManager[Any]:
    """A selective checkpoint skips the operations whose results it has kept, and finds those by counting.

    So it must see none that depends on a guess, or that computes logits on the side.
    """
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    is_selective = modes and "torch.utils.checkpoint" in [type(mode).__module__ for mode in modes]
    return _python_dispatch._disable_current_modes() if is_selective else nullcontext()


def before_data_assignments(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Has `target.data = source` call `callback(target, source)` first, if either has a `__torch_dispatch__`.

    The assignment asks this operator whether the two are alike, and only such tensors have this dispatch key.
    """
    operator, key = "aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    stock = torch.library.get_kernel(operator, key)

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        callback(target, source)
        with torch._C.DisableTorchFunction():
            return stock.call_boxed(keys, target, source)

    _library.impl(operator, kernel, key, with_keyset=True)


def versions(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """Counts the writes that autograd sees."""
    return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]


def without_data(kind: type[_Tensor], like: torch.Tensor, device: torch.device) -> _Tensor:
    """Makes a tensor with no memory. C++ code that asks for its address gets an error."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_storage_access_error_msg(tensor, _NO_DATA)
    return tensor


def writes(operation: Any) -> bool:
    return operation._schema.is_mutable


def is_pointwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags or operation is torch.ops.aten._to_copy.default


def is_composite(operation: Any) -> bool:
    """Whether autograd would have decomposed it. In inference mode, it reaches a subclass as it is."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd")


def function_of(node: object) -> Any:
    """The custom autograd function that has made this `grad_fn`, or None."""
    return getattr(node, "_forward_cls", None)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Its own or global ones, of any kind."""
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def is_being_called(module: torch.nn.Module) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any("_call_impl" in frame.f_code.co_name and frame.f_locals.get("self") is module for frame in frames)


def call_also_after_errors(handle: torch.utils.hooks.RemovableHandle) -> None:
    """Does for a registered forward hook what `always_call=True` does."""
    always_called = handle.extra_dict_ref[1]()
    if always_called is not None:
        always_called[handle.id] = True


def set_container_type(module: torch.nn.Module, kind: type[dict[str, Any]]) -> None:
    """Changes the type of the dictionaries that hold its children and its parameters, which Dynamo guards.

    A type of another library's stays, such as the one with which ZeRO-3 gathers a parameter when it is read.
    """
    for name in ("_modules", "_parameters"):
        if type(held := vars(module).get(name)) in {dict, OrderedDict} - {kind}:
            vars(module)[name] = kind(held)  # type: ignore[arg-type]


def child(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """Unlike `getattr`, it runs no code of the module's. A ScriptModule's children are in no real dictionary."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401
