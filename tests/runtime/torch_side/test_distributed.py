from tests.machine import torchrun


def test_dtensor_on_four_processes():
    assert torchrun(4, "-m", "tests.runtime.torch_side.four_ranks").count("passed") == 12
