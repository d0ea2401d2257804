"""The softmax inside the GEMM at real sizes, and with the host."""

import gc
from functools import partial

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tests.support.heads import head_inputs, head_loss, in_functional, record_walks, step, synchronisations
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse

pytestmark = pytest.mark.parametrize(
    "kernel_device", [pytest.param(("cuda", "triton"), id="cuda", marks=pytest.mark.gpu)], indirect=True
)
both_walks = pytest.mark.parametrize("reduction", ["sum", "none"])


@pytest.mark.parametrize(("tokens", "width", "on_hopper"), [(512, 2048, ["rows"]), (512, 4096, []), (8, 2048, [])])
def test_a_hopper_gpu_takes_it_for_a_narrow_head_with_enough_work(kernel_device, monkeypatch, tokens, width, on_hopper):
    walks, args = record_walks(monkeypatch), head_inputs((tokens,), width, 32000, torch.bfloat16)
    assert_matches_eager(in_functional, head_loss, *args, norm=2)
    assert walks == (on_hopper if torch.cuda.get_device_capability() == (9, 0) else [])


@both_walks
@pytest.mark.parametrize(("width", "classes"), [(768, 50257), (896, 151936)])
@pytest.mark.parametrize("spread", [0.1, 1.0, 8.0])
def test_real_heads_have_eagers_accuracy_and_the_same_bits_on_each_run(in_gemm, width, classes, spread, reduction):
    """At the widest spread most rows overflow."""
    hidden, *others = head_inputs((700,), width, classes, torch.bfloat16)
    args, ours = (hidden.detach().mul_(spread).requires_grad_(), *others), partial(in_functional, reduction=reduction)
    assert_matches_eager(ours, partial(head_loss, reduction=reduction), *args, norm=2)
    first = step(ours, *args)
    for _ in range(5):
        torch.testing.assert_close(step(ours, *args), first, rtol=0, atol=0)
    assert in_gemm


def test_a_chunk_with_offsets_past_2_to_the_31(in_gemm):
    hidden, weight, _, labels = head_inputs((17000,), 64, 128256, torch.bfloat16, ignored=0.0)
    labels[:-100] %= 1000
    labels[-100:] = 1000 + torch.arange(100) // 2  # shared, so they are written into the chunk
    _, *actual = step(partial(in_functional, reduction="sum", memory_budget=2**33), hidden, weight, None, labels)
    parts = [step(partial(head_loss, reduction="sum"), *each) for each in _in_parts(hidden, weight, labels)]
    expected = parts[-1][1][-100:].float(), sum(each[2].float() for each in parts)[1000:1050]
    for ours, eager in zip((actual[0][-100:], actual[1][1000:1050]), expected, strict=True):
        assert (ours - eager).norm() < 0.02 * eager.norm()
    assert in_gemm == ["rows"]


def _in_parts(hidden, weight, labels):
    return [(part, weight, None, own) for part, own in zip(hidden.split(1000), labels.split(1000), strict=True)]


@both_walks
def test_a_weight_with_offsets_past_2_to_the_31(in_gemm, reduction):
    hidden, weight, _, labels = head_inputs((64,), 64, 300, torch.bfloat16)
    far_apart = weight.new_empty(300, 2**23)[:, :64].copy_(weight.detach()).requires_grad_()
    ours = partial(in_functional, reduction=reduction)
    torch.testing.assert_close(step(ours, hidden, far_apart, None, labels), step(ours, hidden, weight, None, labels))
    assert len(in_gemm) == (2 if reduction == "sum" else 4)


@both_walks
def test_one_host_sync_even_at_an_overflow(in_gemm, reduction):
    hidden, weight, bias, labels = head_inputs(classes=300, dtype=torch.bfloat16)
    bias.detach()[7] = 100
    assert (
        synchronisations(partial(step, partial(in_functional, reduction=reduction), hidden, weight, bias, labels)) == 1
    )
    assert in_gemm


@pytest.mark.parametrize("compiles", [False, True])
def test_only_our_own_kernels_run_before_the_first_gemm(in_gemm, compiles):
    """The GPU idles until then, and each of torch's operations takes the host longer than one of these."""
    hidden, weight, _, labels = head_inputs(classes=300, dtype=torch.bfloat16)
    run = partial(step, compiled_with_lossfuse(head_loss) if compiles else in_functional, hidden, weight, None, labels)
    run()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    names = [
        each.name for each in profiler.events() if each.device_type == DeviceType.CUDA and "Memcpy" not in each.name
    ]
    assert names[:3] == ["select_rows", "gather_label_logits", "head_product"] and in_gemm == ["rows"] * 2


@both_walks
def test_a_cuda_graph_replays_an_overflow_that_its_capture_did_not_see(in_gemm, reduction):
    args, ours = head_inputs(classes=300, dtype=torch.bfloat16), partial(in_functional, reduction=reduction)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, *args)
    gc.collect()  # freeing an earlier test's graph or module during a capture aborts the process
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ours, *args)
    for offset in (100, 0):
        args[2].detach()[7] = offset
        graph.replay()
        torch.testing.assert_close(captured, step(ours, *args), rtol=0.02, atol=0.01)
    assert in_gemm
