import pytest

from tests.covering import exhaustive
from tests.machine import torchrun


@pytest.mark.parametrize("backend", ["torch", exhaustive("triton")])
@pytest.mark.slow
def test_dtensor_on_four_processes(backend):
    assert torchrun(4, "-m", "tests.runtime.torch_side.four_ranks", backend).count("passed") == 8
