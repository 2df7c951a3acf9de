import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernel_checks import INTERPRETED

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    gc.set_threshold(50_000)  # as in the server: most objects die young and form no cycles
    # cuDNN would build a plan for each length that transformers attends over.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if INTERPRETED:
        from interpreting import speed_up_interpreter

        speed_up_interpreter()


def pytest_collection_modifyitems(items):
    """The cluster's tests need each other, and an idle worker steals only from a queue's end."""
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("compiles") and torch.cuda.is_available():
        pytest.skip("the kernels run for real")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Each `LLM` runs full collections, which would walk all of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks
