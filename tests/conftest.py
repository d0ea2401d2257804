import gc
import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, as by Thunder.
INTERPRETS = not torch.cuda.is_available()
if INTERPRETS:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # probing the CPU's vector units takes each process 15 seconds

pytest.register_assert_rewrite("tests.support.helpers")

import thunder_lossfuse  # noqa: E402, F401  # has Thunder patched, also where the start-up hook is not installed

# isort: split
import thunder  # noqa: E402
from thunder.dynamo.utils import LazyInductorModule  # noqa: E402

from tests.support import heads, helpers, interpreter, quicker  # noqa: E402
from thunder_lossfuse._thunder.passes import order  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
quicker.adjust()
with torch.device("cpu"):  # torch lists its factories once, and inside `from_pretrained` would miss `linspace`
    torch.empty(0)
if INTERPRETS:
    interpreter.adjust()

_GPU, _NVFUSER = pytest.mark.gpu, pytest.mark.nvfuser
_CPU = pytest.param(("cpu", "auto"), id="cpu")
_INTERPRETED = pytest.param(("cpu", "triton"), id="cpu-triton", marks=pytest.mark.interpreter)
_INTERPRETED_IF_EXTENDED = pytest.param(
    ("cpu", "triton"), id="cpu-triton", marks=[pytest.mark.interpreter, pytest.mark.extended]
)
_TRITON = pytest.param(("cuda", "triton"), id="cuda-triton", marks=_GPU)
_WITH_NVFUSER = [
    pytest.param(("cuda", name), id=f"cuda-{name}", marks=[_GPU, _NVFUSER]) for name in ("nvfuser", "auto")
]


def pytest_collection_modifyitems(items):
    missing = {
        "gpu": INTERPRETS and "needs CUDA",
        "nvfuser": thunder.get_executor("nvfuser") is None and "needs nvFuser",
        "interpreter": not INTERPRETS and "the kernels run on the GPU here",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    item.runtest = quicker.with_a_deep_stack(item.runtest)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the imported modules


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report the frozen objects as leaks


def _on(request, monkeypatch):
    device, backend = request.param
    monkeypatch.setattr(helpers, "BACKEND", backend)
    # The context is a function mode, which most programs lack and which slows each of torch's calls.
    with nullcontext() if request.param == ("cpu", "auto") else torch.device(device):
        yield device


@pytest.fixture(params=[_CPU, _INTERPRETED, _TRITON, *_WITH_NVFUSER])
def device(request, monkeypatch):
    """Runs the test on each back end of each device, which is the default one for new tensors."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_CPU, _INTERPRETED_IF_EXTENDED, _TRITON, *_WITH_NVFUSER])
def wide_device(request, monkeypatch):
    """As `device`, for rows of a real vocabulary, on which the interpreter is slow."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_INTERPRETED, _TRITON])
def kernel_device(request, monkeypatch):
    """As `device`, on the Triton kernels only."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_CPU, _WITH_NVFUSER[0]])
def decomposition_device(request, monkeypatch):
    """As `device`, on the decompositions only."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_CPU, _INTERPRETED, _TRITON, _WITH_NVFUSER[1]])
def chunk_device(request, monkeypatch):
    """As `device`, where a linear layer is fused."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_CPU, _WITH_NVFUSER[1]])
def default_device(request, monkeypatch):
    """As `device`, with `lossfuse_ex` only."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_CPU, _TRITON])
def eager_device(request, monkeypatch):
    """As `device`, for code that runs without Thunder."""
    yield from _on(request, monkeypatch)


@pytest.fixture(params=[_TRITON, *_WITH_NVFUSER])
def gpu(request, monkeypatch):
    """As `device`, on the GPU only."""
    yield from _on(request, monkeypatch)


@pytest.fixture
def as_a_large_head(monkeypatch):
    """Small inputs drop their ignored rows, and keep to three GEMMs in cuBLAS, on the kernels too."""
    heads.tune(monkeypatch, widest_in_gemm=-1, least_work_for_sync=0, fewest_chunk_rows=1)


@pytest.fixture
def in_gemm(kernel_device, as_a_large_head, monkeypatch):
    """As `kernel_device`, with the softmax inside the GEMM of any head that it suits. Returns the walks taken."""
    if kernel_device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    heads.tune(monkeypatch, has_kernels=True, widest_in_gemm=2**20, fewest_smoothed_in_gemm=0)
    return heads.record_walks(monkeypatch)


@pytest.fixture
def in_fp8(in_gemm, monkeypatch):
    """As `in_gemm`, with the tail in 8 bits for a head of any size that permits it."""
    heads.tune(monkeypatch, **heads.ANY_SIZE_IN_FP8)
    return in_gemm


@pytest.fixture
def separate_readers(monkeypatch):
    """Each loss keeps its own operator, as with symbolic shapes."""
    monkeypatch.setattr(order, "with_readouts", lambda trace: None)


@pytest.fixture
def quick_inductor(request, monkeypatch):
    """On the CPU, building the attention masks' C++ would take most of the time. The extended cases keep it."""
    if not torch.cuda.is_available() and not request.node.get_closest_marker("extended"):
        monkeypatch.setattr(LazyInductorModule, "forward", lambda self, *args: self.graph_module(*args))


@pytest.fixture(params=["jit", "thunderfx"])
def via(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    heads.tune(monkeypatch, fewest_deferred_logits=0)  # or eager would run most tests of `defer_logits` on a GPU
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()  # parallel workers share the GPU
