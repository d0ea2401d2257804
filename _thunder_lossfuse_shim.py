"""Lets Thunder run on a torch that is newer than it. Each patch first checks that this torch needs it.

The module stands outside the package, so that the start-up hook can load it alone in the middle of
`import thunder`. It imports torch only when Thunder really loads, not when a program asks whether Thunder is there.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import BuiltinMethodType, ModuleType
from typing import Any

NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")
_is_searching = False
_waiting: list[Callable[[], None]] = []


def when_thunder_is_imported(callback: Callable[[], None]) -> None:
    """Calls it now if Thunder is imported, and otherwise at the end of `import thunder`."""
    if sys.modules.get("thunder"):
        callback()
    else:
        _waiting.append(callback)
        sys.meta_path.insert(0, _Finder())  # the start-up hook may be off


def import_thunder() -> None:
    """With the patches, also where the start-up hook is off."""
    spec = importlib.util.find_spec("thunder")
    if spec is not None and not _is_lightnings(spec):
        if spec.origin != getattr(sys.modules["__main__"], "__file__", None):  # or the program would run twice
            importlib.import_module("thunder")  # the error of a broken install says more than this one
        raise ImportError(f"the name thunder belongs to another module, {spec.origin or 'a folder'}")
    with _patched_import():
        importlib.import_module("thunder")


def find_thunder() -> ModuleSpec | None:
    """For the start-up hook: what the other finders find, with a loader that patches."""
    global _is_searching
    if _is_searching:
        return None
    _is_searching = True
    try:
        spec = importlib.util.find_spec("thunder")
    finally:
        _is_searching = False
    if spec is None or type(spec.loader) is not SourceFileLoader or not _is_lightnings(spec):
        return None
    spec.loader = _Loader(spec.loader.name, spec.loader.path)
    return spec


def _is_lightnings(spec: ModuleSpec) -> bool:
    """A user's own module, or another project, may have the same name."""
    folders = spec.submodule_search_locations or ()
    return any(os.path.isfile(os.path.join(folder, "core", "jit_ext.py")) for folder in folders)


def _torch_is_before(*release: int) -> bool:
    """A build from source, such as 2.11.0a0+git, has its release's behaviour but sorts before it."""
    import torch

    return tuple(map(int, torch.__version__.split(".")[:2])) < release


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return find_thunder() if name == "thunder" else None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _patched_import():
            super().exec_module(module)
        while _waiting:
            _waiting.pop()()


@contextmanager
def _patched_import() -> Iterator[None]:
    with named_tensor_methods(), function_apply_with_a_func():
        yield
    catch_builtin_apply()
    keep_one_result_in_a_tuple()
    leave_nested_functions_to_inductor()
    generate_code_after_splitting()


@contextmanager
def named_tensor_methods() -> Iterator[None]:
    """Thunder lists them on import, and torch 2.13 removed them. They exist only until the import ends."""
    import torch

    missing = [name for name in NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)]
    for name in missing:
        setattr(torch.Tensor, name, _removed_method(name))
    try:
        yield
    finally:
        for name in missing:
            delattr(torch.Tensor, name)


def _removed_method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    method.__name__ = name
    return method


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The key under which Thunder keeps its way to trace a custom autograd function."""
    return function.apply(*args, **kwargs)


class _ApplyWithFunc:
    """Subclasses still get the builtin, so a module that keeps `SomeFunction.apply` keeps the real one."""

    def __init__(self, builtin: Any, base: type) -> None:
        self._builtin, self._base = builtin, base

    def __get__(self, instance: Any, owner: type) -> Any:
        return (classmethod(_apply) if owner is self._base else self._builtin).__get__(instance, owner)


@contextmanager
def function_apply_with_a_func() -> Iterator[None]:
    """Thunder reads `Function.apply.__func__` on import, and since torch 2.14 `apply` is a builtin without one."""
    from torch.autograd import Function

    if hasattr(Function.apply, "__func__"):
        yield
        return
    builtin = vars(Function)["apply"]
    Function.apply = _ApplyWithFunc(builtin, Function)
    try:
        yield
    finally:
        Function.apply = builtin


def catch_builtin_apply() -> None:
    """Has `thunder.jit` trace the builtin `apply` as it did the Python one, with the function's own backward."""
    from thunder.core import interpreter, jit_ext
    from torch.autograd import Function

    stock = jit_ext.general_jit_lookaside
    if _apply not in jit_ext._general_jit_lookaside_map or hasattr(stock, "__wrapped__"):
        return

    @wraps(stock)
    def find_lookaside(callee: Any, *args: Any, **kwargs: Any) -> Any:
        owner = callee.__self__ if isinstance(callee, BuiltinMethodType) and callee.__name__ == "apply" else None
        if isinstance(owner, type) and issubclass(owner, Function):
            return partial(jit_ext._general_jit_lookaside_map[_apply], interpreter.wrap_const(owner))
        return stock(callee, *args, **kwargs)

    jit_ext.general_jit_lookaside = find_lookaside


def keep_one_result_in_a_tuple() -> None:
    """Since torch 2.11 Dynamo takes a custom function's only result as `results[0]`. Thunder would give a first row."""
    import torch
    from thunder.core import interpreter, jit_ext, proxies

    lookasides, operator = jit_ext._general_jit_lookaside_map, torch.ops.higher_order.autograd_function_apply
    stock = lookasides[operator]
    if _torch_is_before(2, 11) or stock.__module__ == __name__:
        return

    def apply(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if isinstance(getattr(result, "value", None), proxies.TensorProxy):
            return interpreter.wrap((result.value,), provenance=result.provenance)
        return result

    lookasides[operator] = apply


def leave_nested_functions_to_inductor() -> None:
    """Since torch 2.11 Dynamo's custom function has an argument at which Thunder hangs inside a checkpoint."""
    import torch

    if _torch_is_before(2, 11):
        return
    utils: Any = importlib.import_module("thunder.dynamo.utils")
    stock = utils.is_graphmodule_supported_by_thunder
    if stock.__module__ == __name__:
        return

    def is_supported(body: Any, options: Any) -> Any:
        if body.graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply):
            return False, utils.SplitReason(utils.SplitReasonType.UNSUPPORTED_NODE, "a nested custom autograd function")
        return stock(body, options)

    utils.is_graphmodule_supported_by_thunder = is_supported


def generate_code_after_splitting() -> None:
    """Since torch 2.12 a split graph writes its `forward` at the first call, which Thunder would trace and fail in."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    splits_lazily = hasattr(importlib.import_module("torch.fx.passes.split_module"), "_make_graph_module")
    if not splits_lazily:
        return
    splitter: Any = importlib.import_module("thunder.dynamo.splitter")
    stock = splitter.split_module
    if stock.__module__ == __name__:
        return

    def split_module(*args: Any, **kwargs: Any) -> Any:
        whole = stock(*args, **kwargs)
        for part in whole.children():
            _LazyGraphModule.force_recompile(part)
        return whole

    splitter.split_module = split_module
