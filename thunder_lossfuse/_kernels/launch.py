"""Compiles a kernel for an explicit signature, and launches it past Triton's bookkeeping.

That bookkeeping takes the host longer than the launch itself. It also specialises on the values of integers in tuples,
so it would compile again for a new row count.
"""

import contextlib
import io
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from thunder_lossfuse._platform.versions import series

Start = Callable[[int, Sequence[object]], None]  # takes the number of programs, and the arguments

INTERPRETS = triton.knobs.runtime.interpret
_NO_SCRATCH, _NO_HOOKS = (None, None), (None, None, None)  # arguments of Triton's launcher
_HINTED = 16
# A direct launch has only the handle of a binary's function, which Triton 3.9 unloads when the binary is freed.
_binaries: dict[Hashable, CompiledKernel] = {}


class Tiles(TensorDescriptor):
    """A matrix whose maker has checked its alignment. Triton's own checks take as long as a launch."""

    def __init__(self, matrix: Tensor, *tile: int, shape: tuple[int, int] | None = None) -> None:
        """With a `shape`, it is the start of a flat buffer."""
        self.base, self.shape, self.block_shape = matrix, [*(shape or matrix.shape)], [*tile]
        self.strides = [shape[1] if shape else matrix.stride(0), 1]


class Kernel:
    def __init__(self, function: triton.JITFunction, aligned: Collection[str] = (), **options: int) -> None:
        """It is compiled apart for `aligned` arguments that are multiples of 16, which allow wide accesses."""
        # Contracting x·scale - max would subtract a rounded max from an unrounded product.
        self.function, self._options = function, options | {"enable_fp_fusion": False}
        self._names, self._aligned, self._starts = function.arg_names, aligned, dict[Hashable, Start]()

    def __call__(self, programs: int, device: int, named: Mapping[str, Any]) -> None:
        """Takes its arguments from `named`; a missing one is None. The CPU's index as a device is negative."""
        arguments: list[Any] = list(map(named.get, self._names))
        if INTERPRETS:
            return self.function[(programs,)](*arguments)
        if device >= 0 and device != torch.accelerator.current_device_index():
            with torch.cuda.device(device):
                return self(programs, device, named)
        values, kinds = arguments.copy(), [device, *map(arguments.__getitem__, self.function.constexprs)]
        for place, value in enumerate(arguments):  # a kind holds all for which there could be another binary
            if (kind := type(value)) is int:
                kinds.append(value % _HINTED == 0)
            elif kind is Tiles:
                kinds.append((value.base.dtype, *value.block_shape))
            elif value is not None and kind is not float and isinstance(value, Tensor):
                values[place] = address = value.data_ptr()
                kinds.append((value.dtype, address % _HINTED == 0))
            else:
                kinds.append(kind)
        if (start := self._starts.get(key := tuple(kinds))) is None:
            start = self._starts[key] = self.bind(arguments, device)
        return start(programs, values)

    def bind(self, examples: Sequence[object], device: int) -> Start:
        """Compiles for arguments like these. Inside a tuple, a scalar's example may be its type in Triton.

        The result takes a tensor as its address, or Triton would ask the driver about it.
        """
        if INTERPRETS:
            return lambda programs, arguments: self.function[(programs,)](*arguments)
        signature, constants, hints = {}, dict[tuple[int, ...], object](), {}
        for parameter, value in zip(self.function.params, examples, strict=True):
            path = (parameter.num,)
            own = _type_of(tl.constexpr(value) if parameter.is_constexpr else value, path, constants)
            scalar_types = {} if parameter.is_constexpr else {int: parameter.annotation_type, float: "fp32"}
            signature[parameter.name] = scalar_types.get(type(value), own)
            number = value.data_ptr() if isinstance(value, Tensor) else value
            if parameter.name in self._aligned and type(number) is int and number % _HINTED == 0:
                hints[path] = [["tt.divisibility", _HINTED]]
        target = triton.runtime.driver.active.get_current_target()
        key = self.function, *signature.values(), *constants.values(), *hints, *self._options.values(), target, device
        if key not in _binaries:
            _binaries[key] = triton.compile(
                ASTSource(self.function, signature, constants, hints), target, self._options
            )
        return starter(_binaries[key], device)


def kernel(aligned: Collection[str] = (), **options: int) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(triton.jit(function), aligned, **options)


def _type_of(value: object, path: tuple[int, ...], constants: dict[tuple[int, ...], object]) -> object:
    """Also collects the `constants`, by their paths."""
    if isinstance(value, tuple):
        types: list[Any] = [_type_of(inner, (*path, place), constants) for place, inner in enumerate(value)]
        return type(value)(*types)
    if value is None or isinstance(value, tl.constexpr):
        constants[path] = getattr(value, "value", None)
        return "constexpr"
    if isinstance(value, tl.dtype):
        return value.mangle()
    return {int: "i64", float: "fp64"}.get(type(value)) or mangle_type(value)


def starter(binary: CompiledKernel, device: int) -> Start:
    binary[1, 1, 1]  # loads it, also after an attempt that ran out of memory
    stream = partial(triton.runtime.driver.active.get_current_stream, device)
    direct = DIRECT_LAUNCHES.get(series(triton.__version__))
    if direct is None or binary.run.global_scratch_size or binary.run.profile_scratch_size:
        return lambda programs, arguments: binary[programs, 1, 1](*arguments, stream=stream())
    return direct(binary, stream)


def _start_on_3_6(binary: CompiledKernel, stream: Callable[[], int]) -> Start:
    run, launch = binary.run, binary.run.launch
    modes = run.launch_cooperative_grid, run.launch_pdl
    constant = binary.function, *modes, *_NO_SCRATCH, binary.packed_metadata, *_NO_HOOKS
    return lambda programs, arguments: launch(programs, 1, 1, stream(), *constant, *arguments)


def _start_on_3_9(binary: CompiledKernel, stream: Callable[[], int]) -> Start:
    run, launch = binary.run, binary.run.launch
    modes, types = (run.launch_cooperative_grid, run.launch_pdl), (run.arg_annotations, run.kernel_signature)
    constant = binary.function, *modes, binary.packed_metadata, *_NO_HOOKS, *_NO_SCRATCH, *types
    return lambda programs, arguments: launch(programs, 1, 1, stream(), *constant, tuple(arguments))


# Triton's private launcher. Its arguments change between releases, so a release is listed only once the tests have
# passed with it on a GPU.
DIRECT_LAUNCHES = {"3.6": _start_on_3_6, "3.9": _start_on_3_9}


@triton.jit
def _store_zero(pointer: tl.tensor) -> None:
    tl.store(pointer, 0.0)


def why_not_compiled(target: GPUTarget) -> str | None:
    """Triton's `ptxas` rejects a GPU that is newer than itself. Only the first process waits for this binary."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # on an error it prints all of the PTX
            triton.compile(ASTSource(_store_zero, {"pointer": "*fp32"}), target)
    except Exception as error:  # each stage of the compiler has errors of its own
        cause = next((line for line in str(error).splitlines() if "fatal" in line), type(error).__name__)
        return f"Triton {triton.__version__} cannot compile for sm_{target.arch} ({cause}). A newer Triton may"
    return None
