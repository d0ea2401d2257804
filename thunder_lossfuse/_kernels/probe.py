"""Finds out whether Triton can compile for a GPU. Its `ptxas` rejects any that is newer than itself."""

import contextlib
import io

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _store_zero(pointer: tl.tensor) -> None:
    tl.store(pointer, 0.0)


def why_not_compiled(target: GPUTarget) -> str | None:
    """Triton keeps the binary on disk, so only the first process waits for it."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # on an error it prints all of the PTX
            triton.compile(ASTSource(_store_zero, {"pointer": "*fp32"}), target)
    except Exception as error:  # each stage of the compiler has errors of its own
        cause = next((line for line in str(error).splitlines() if "fatal" in line), type(error).__name__)
        return f"Triton {triton.__version__} cannot compile for sm_{target.arch} ({cause}). A newer Triton may"
    return None
