"""Launches a binary past Triton's bookkeeping, which takes the host longer than the launch itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from thunder_lossfuse._platform.versions import series

Start = Callable[[int, Sequence[Any]], None]  # takes the number of programs, and the arguments

_NO_SCRATCH, _NO_HOOKS = (None, None), (None, None, None)  # arguments of Triton's launcher
# A direct launch has only the handle of a binary's function. Triton 3.9 unloads that when the binary is freed, as after
# its cache is cleared.
_loaded: list[CompiledKernel] = []
_HINTED = 16  # Triton compiles apart for addresses and integers that are multiples of this


class Tiles(TensorDescriptor):
    """A matrix whose maker has checked its alignment. Triton's own checks take as long as a launch."""

    def __post_init__(self) -> None:
        pass


def in_tiles(matrix: Tensor, *tile: int) -> Tiles:
    return Tiles(matrix, list(matrix.shape), [matrix.stride(0), 1], list(tile))


def starter(binary: CompiledKernel, device: int) -> Start:
    """Its tensors should be given as addresses, or Triton asks the driver about each."""
    binary[1, 1, 1]  # loads it, also after an attempt that ran out of memory
    stream = partial(triton.runtime.driver.active.get_current_stream, device)
    direct = DIRECT_LAUNCHES.get(series(triton.__version__))
    if direct is None or binary.run.global_scratch_size or binary.run.profile_scratch_size:
        return lambda programs, arguments: binary[programs, 1, 1](*arguments, stream=stream())
    _loaded.append(binary)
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


def launcher(kernel: Any, **options: int) -> Callable[..., None]:
    """Returns `launch(programs, device, *arguments)` for a kernel with no tuple among its arguments.

    It takes all of them, in order. The tensors are on the device with that index, and the CPU's is negative.
    """
    # Contracting x·scale - shift would subtract a rounded shift from an unrounded product.
    options |= {"enable_fp_fusion": False}
    if triton.knobs.runtime.interpret:
        return lambda programs, device, *arguments: kernel[(programs,)](*arguments, **options)
    starts: dict[tuple[Any, ...], Start] = {}
    constants = kernel.constexprs

    def launch(programs: int, device: int, *arguments: Any) -> None:
        if device >= 0 and device != torch.accelerator.current_device_index():
            with torch.cuda.device(device):
                return launch(programs, device, *arguments)
        values, kinds = _values_and_kinds(arguments)
        key = device, *kinds, *[arguments[place] for place in constants]
        if (start := starts.get(key)) is None:
            start = starts[key] = starter(kernel.warmup(*arguments, grid=(1,), **options), device)
        return start(programs, values)

    return launch


def _values_and_kinds(arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A kind holds all for which Triton could pick another binary."""
    values, kinds = list(arguments), []
    for place, each in enumerate(arguments):
        kind: Any = type(each)
        if kind is int:
            kind = each % _HINTED == 0, each == 1, each >= 2**31
        elif kind is Tiles:
            kind = each.base.dtype, *each.block_shape
        elif each is not None and isinstance(each, Tensor):
            values[place] = address = each.data_ptr()
            kind = each.dtype, address % _HINTED == 0
        kinds.append(kind)
    return values, kinds
