import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_rows_close(actual, expected, tolerance=None):
    """Check the relative error of each row, so that correct rows cannot average out an incorrect one."""
    assert actual.shape == expected.shape
    tolerance = tolerance or TOLERANCE[actual.dtype]
    actual, expected = (t.cpu().double().flatten(1) for t in (actual, expected))
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-9)).max().item()
    assert error < tolerance
