import re
import sys

import numpy as np
import pytest

from examples import toy_model
from tests.machine import GPU, run, torchrun


def test_quickstart():
    found = re.findall(r"backend (\w+) +error (\S+)", run(sys.executable, "examples/quickstart.py"))
    assert [backend for backend, _ in found] == (["triton", "pallas"] if GPU else ["torch", "xla"])
    assert all(float(error) < 1e-5 for _, error in found)


@pytest.mark.slow
def test_the_two_trainers_give_one_loss_curve():
    outputs = [
        run(sys.executable, "-m", "examples.train_jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8"),
        torchrun(4, "-m", "examples.train_torch"),
    ]
    in_jax, in_torch = (np.array(re.findall(r"loss (\S+)", output), float) for output in outputs)
    assert len(in_jax) == toy_model.STEPS
    assert in_jax[-1] < in_jax[0] / 2
    np.testing.assert_allclose(in_torch, in_jax, rtol=1e-4)
