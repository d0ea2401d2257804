"""Why Thunder has no nvFuser, and the cure. Thunder itself hides an nvFuser that fails to import."""

import importlib
import re
from functools import cache
from importlib import metadata

import torch
from thunder.extend import get_executor

NVFUSER = "nvfuser"
LONGEST_ROW_BYTES = 2**19  # with two sums over a longer row, its kernel crashes the process
_BUILD = re.compile(r"nvfuser[-_]cu(?P<cuda>\d+)(?P<cuda_minor>\d)[-_]torch(?P<torch>\d)(?P<torch_minor>\d+)")


def _installed_build() -> str | None:
    return next(
        (package.name for package in metadata.distributions() if (package.name or "").startswith(NVFUSER)), None
    )


@cache
def why_broken() -> str | None:
    """Returns None if nvFuser works, is not installed, or has no GPU to run on."""
    if get_executor(NVFUSER) is not None or not torch.cuda.is_available() or not (name := _installed_build()):
        return None
    try:
        importlib.import_module("nvfuser_direct")
        cause = "is too old for Thunder"
    except Exception as error:  # a missing symbol or library, mostly
        cause = f"does not import ({error})"
    if build := _BUILD.fullmatch(name):
        made_for = "torch {torch}.{torch_minor} with CUDA {cuda}.{cuda_minor}".format_map(build.groupdict())
        cause += f". It is built for {made_for}, and this is torch {torch.__version__} with CUDA {torch.version.cuda}"
    return f"nvFuser {cause}. Run `pip uninstall {name}`, or install a torch and an nvFuser that match"


def why_unavailable() -> str | None:
    if get_executor(NVFUSER) is not None:
        return None
    if not torch.cuda.is_available():
        return "nvFuser needs a GPU"
    return why_broken() or "nvFuser is not installed. On Python 3.10 or 3.12, the extra [nvfuser-cu128] brings it"
