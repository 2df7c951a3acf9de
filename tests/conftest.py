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
    # cuDNN would build a plan for each length that transformers attends over.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if INTERPRETED:
        from triton.runtime.interpreter import InterpretedFunction

        # Each call of a subroutine patches Triton's language anew, which is most of the time taken.
        call, patched = InterpretedFunction.__call__, set()

        def call_patching_once(self, *args, **kwargs):
            if self.fn.__module__ in patched:
                return self.rewrite()(*args, **kwargs)
            patched.add(self.fn.__module__)
            return call(self, *args, **kwargs)

        InterpretedFunction.__call__ = call_patching_once


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("compiles") and torch.cuda.is_available():
        pytest.skip("the kernels run for real")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
