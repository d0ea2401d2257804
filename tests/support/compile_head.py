"""Compiles the head's kernels for an H100 that need not be there, and prints what their binaries show.

It makes real calls of `functional`, so each binary that a user would wait for is counted.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from thunder_lossfuse import functional
from thunder_lossfuse._head import rows
from thunder_lossfuse._kernels import launch, selection
from thunder_lossfuse._planner.hardware import CPU, HARDWARE
from thunder_lossfuse._trl import heads

WIDTH, CLASSES = 896, 1003


def train(tokens, ignored=0.0, bias=False, trains=(True, True), **options):
    hidden, weight = (
        torch.zeros(size, WIDTH, dtype=torch.bfloat16, requires_grad=is_trained)
        for size, is_trained in zip((tokens, CLASSES), trains, strict=True)
    )
    labels = torch.zeros(tokens + 1, dtype=torch.int64)[tokens % 2 :][:tokens]  # at changing alignments
    labels[: int(ignored * tokens)] = -100
    linear_bias = torch.zeros(CLASSES, dtype=torch.bfloat16, requires_grad=True) if bias else None
    loss = functional.linear_cross_entropy(hidden, weight, labels, linear_bias=linear_bias, **options)
    if loss.requires_grad:
        loss.sum().backward()


def with_new_row_counts():
    for tokens, ignored in ((64, 0.0), (1, 0.0), (33, 0.5), (160, 0.1), (257, 0.0)):
        train(tokens, ignored)
        train(tokens, ignored, reduction="none")


def with_an_adapter():
    shapes = (32, WIDTH), (CLASSES, WIDTH), (32, 16), (CLASSES, 16)
    hidden, weight, *adapter = (torch.zeros(each, dtype=torch.bfloat16, requires_grad=True) for each in shapes)
    functional.linear_cross_entropy(hidden, weight.detach(), torch.zeros(32, dtype=torch.int64), adapter=adapter)


def as_in_trl(outputs, passes):
    hidden, weight = (torch.zeros(size, WIDTH, dtype=torch.bfloat16, requires_grad=True) for size in (32, CLASSES))
    head, labels = heads.Heads(None), torch.zeros(32, dtype=torch.int64)
    for _ in range(passes):
        head.log_probs(hidden, weight, None, labels, 1.0, 0, None, 1.0, outputs, None, None)[0].sum().backward()


CASES = {
    "mean": lambda: train(32),
    "each token": lambda: train(32, reduction="none"),
    "new row counts": with_new_row_counts,
    "frozen": lambda: train(32, trains=(True, False), reduction="none"),
    "smoothed": lambda: train(32, bias=True, label_smoothing=0.1),
    "options": lambda: train(32, bias=True, softcap=30.0, weight=torch.ones(CLASSES)),
    "adapter": with_an_adapter,
    "SFT": lambda: as_in_trl(("entropy", "is_top1"), passes=2),
    "DPO": lambda: as_in_trl(("entropy", "is_top1", "mean_logits"), passes=1),
    "GRPO": lambda: as_in_trl(("entropy",), passes=1),
    "fp8": lambda: train(32, grad_precision="fp8"),
    "fp8, each token": lambda: train(32, reduction="none", grad_precision="fp8"),
}


def described(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    return {"name": binary.name, "ptx": binary.asm["ptx"], "shared": binary.metadata.shared, "stack": stack}


def compile_all():
    """Returns the binaries that each case adds."""
    built = {}

    def compile_only(binary, device):
        built[binary.hash] = binary
        return lambda programs, arguments: None

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch.starter, select = compile_only, selection.select  # no kernel runs, so torch finds the rows
    selection.select = lambda *args: select(*args) and rows._select_in_torch(*args)
    index_select = torch.Tensor.index_select  # nor does one write a sample of the classes
    torch.Tensor.index_select = lambda tensor, dim, index: index_select(tensor, dim, index % tensor.shape[dim])
    limits = {"widest_in_gemm": WIDTH, "least_work_for_sync": 0, "chunk_rows": 64, "fewest_smoothed_in_gemm": 0}
    limits |= {"fewest_in_fp8": 1, "least_fp8_work": 0, "largest_fp8_peak": 1e4}
    HARDWARE[torch.device("cpu")] = CPU._replace(has_kernels=True, **limits)
    report = {}
    for name, case in CASES.items():
        before = len(built)
        case()
        report[name] = list(built.values())[before:]
    return report


if __name__ == "__main__":
    json.dump({name: [*map(described, binaries)] for name, binaries in compile_all().items()}, sys.stdout)
