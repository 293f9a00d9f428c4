"""Triton kernels run on the GPU where there is one, and under Triton's interpreter elsewhere."""

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    return request.param


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
