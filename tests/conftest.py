import pytest
import thunder
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available() or thunder.get_executor("nvfuser") is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA and nvFuser"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test on each device, as the default one for new tensors."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=["jit", "thunderfx"])
def via(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
