import os

import pytest

from kvferry.device.process_tuning import configure_cuda_allocator


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ("expandable_segments:True", "expandable_segments:False"),
        (
            "max_split_size_mb:64, expandable_segments: True",
            "max_split_size_mb:64, expandable_segments:False",
        ),
        ("backend:cudaMallocAsync,max_split_size_mb:64", "backend:native,max_split_size_mb:64"),
        ("roundup_power2_divisions:[256:1,>:8]", "roundup_power2_divisions:[256:1,>:8]"),
    ],
)
def test_only_the_options_that_break_cuda_ipc_are_overridden(monkeypatch, variable, inherited, expected):
    monkeypatch.setenv(variable, inherited)
    configure_cuda_allocator()
    assert os.environ[variable] == expected
