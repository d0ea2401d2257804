"""The second table of `explain` agrees with the profiler and the allocator."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.deferred import deferred_layer
from tests.support.heads import ANY_SIZE_IN_FP8, flat_loss, gemm_count, head_inputs, peak_bytes, step, tune
from tests.support.helpers import compiled_with_lossfuse, extended
from thunder_lossfuse import explain


def heads(explained):
    """Each head's cells."""
    return [re.split(" {2,}", line.strip()) for line in explain(explained).split("\n\n")[1].splitlines()[2:]]


def size(cell):
    return float(cell.removesuffix(" MiB")) * 2**20


def built(front_end, reduction, **options):
    if front_end == "thunder":
        compiled = compiled_with_lossfuse(
            lambda h, w, y: flat_loss(F.linear(h, w).float(), y, reduction=reduction), **options
        )
        return compiled, compiled
    head = deferred_layer(memory_budget=options.pop("budget", None), **options)
    return lambda h, w, y: flat_loss(head(h, w).float(), y, reduction=reduction), head


@pytest.mark.parametrize("front_end", ["thunder", "deferred"])
@pytest.mark.parametrize(
    ("reduction", "ignored", "trains_weight"),
    [extended("mean", 0, True), ("mean", 0.5, False), extended("none", 0, True)],
)
def test_on_the_cpu(front_end, reduction, ignored, trains_weight, monkeypatch):
    tune(monkeypatch, chunk_rows=256)
    hidden, weight, _, labels = head_inputs((512,), 8, 2048, ignored=ignored)
    (fn, explained), args = built(front_end, reduction), (hidden, weight.requires_grad_(trains_weight), labels)
    step(fn, *args)
    gemms, peak = gemm_count(lambda: step(fn, *args), 512, weight), peak_bytes(lambda: step(fn, *args))
    ((shape, dtype, count, path, reported, scratch, spared),) = heads(explained)
    assert (shape, dtype, count, path, spared) == ("512 × 8 × 2048", "float32", "1", "chunks in torch", "4 MiB")
    assert float(reported) == pytest.approx(gemms, abs=0.05)
    assert 0.9 * peak < size(scratch) < 1.4 * peak  # it allows for the largest temporaries of torch's operations


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "reduction", "options", "path", "gemms"),
    [
        (torch.float32, "mean", {}, "softmax after the GEMM", "3"),
        (torch.bfloat16, "mean", {}, "softmax in the GEMM", "3"),
        (torch.bfloat16, "none", {}, "softmax in the GEMM", "4"),
        (torch.bfloat16, "none", {"budget": 2**31}, "softmax in the GEMM", "3"),
        (torch.bfloat16, "mean", {"grad_precision": "fp8"}, "softmax in the GEMM, fp8", "3"),
    ],
)
def test_on_a_hopper_gpu(dtype, reduction, options, path, gemms, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    tune(monkeypatch, **ANY_SIZE_IN_FP8)
    with torch.device("cuda"):
        hidden, weight, _, labels = head_inputs((8192,), 256, 50304, dtype, ignored=0)
        fn, explained = built("thunder", reduction, **options)
        step(fn, hidden, weight, labels)
        peak = peak_bytes(lambda: step(fn, hidden, weight, labels)) - hidden.nbytes - weight.nbytes
    ((*_, own_path, own_gemms, scratch, _),) = heads(explained)
    assert (own_path, own_gemms) == (path, gemms) and size(scratch) == pytest.approx(peak, rel=0.1)


def test_each_head_of_the_last_step_has_a_row():
    head, (hidden, weight, _, labels) = deferred_layer(), head_inputs(ignored=0)
    for _ in range(2):
        sum(flat_loss(head(hidden[rows], weight), labels[rows]) for rows in (slice(8), slice(8, 16))).backward()
    assert [(row[0], row[2], row[4]) for row in heads(head)] == [("8 × 16 × 43", "1", "3"), ("8 × 16 × 43", "1", "4")]
    with torch.no_grad():
        [F.log_softmax(part, -1).argmax(-1) for part in head(hidden, weight).split(4)]
    assert [(row[0], row[4]) for row in heads(head)] == [("24 × 16 × 43", "1")]
