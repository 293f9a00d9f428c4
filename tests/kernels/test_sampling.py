import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.sampling import ops as sampling
from kvferry_kernels.sampling import triton_kernel as gpu

# temperature, top_k, top_p, min_p
SETTINGS = torch.tensor(
    [
        [0, 0, 1, 0],
        [1, 0, 1, 0],
        [0.7, 20, 1, 0],
        [1.3, 0, 0.8, 0],
        [1, 0, 1, 0.05],
        [0.6, 50, 0.9, 0.01],
        [1, 1, 0.01, 1],
    ]
)


def make_random_keys(rows):
    return torch.randint(-(2**31), 2**31, (rows, 2), dtype=torch.int32)


def test_thresholds_match_transformers():
    logits = torch.randn(len(SETTINGS), 3000) * 3
    kept = logits >= sampling.compute_logit_thresholds(logits, SETTINGS)[:, None]
    for row, row_kept, (temperature, top_k, top_p, min_p) in zip(
        logits[1:], kept[1:], SETTINGS[1:].tolist(), strict=True
    ):
        scores = row[None] / temperature
        for warper in TopKLogitsWarper(int(top_k) or 3000), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
            scores = warper(None, scores)
        assert torch.equal(row_kept, scores[0].isfinite())


def test_samples_follow_the_distribution():
    logits, rows = torch.tensor([2.0, 1.0, 0.0, -1.0, -torch.inf, 0.5]), 20_000
    tokens = sampling.sample_tokens(
        logits.repeat(rows, 1), torch.tensor([[0.8, 0, 1, 0]] * rows), make_random_keys(rows), None
    )
    assert tokens.bincount() / rows == pytest.approx((logits / 0.8).softmax(0), abs=0.01)


def test_nan_logits_give_a_valid_token(device):
    logits, settings = torch.full((1, 50), torch.nan).to(device), torch.tensor([[1.0, 5, 0.9, 0]]).to(device)
    token = sampling.sample_tokens(
        logits, settings, make_random_keys(1).to(device), sampling.compute_logit_thresholds(logits, settings)
    )
    assert 0 <= token.item() < 50


def test_kernels_match_numpy(device, dtype):
    rows, vocab = len(SETTINGS), 9001
    logits, keys = (torch.randn(rows, vocab) * 3).to(dtype), make_random_keys(rows)
    masked = torch.tensor([0, 3, 5], dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (3, ceil_div(vocab, 32)), dtype=torch.int32)
    device_logits = logits.to(device, copy=True)
    gpu.apply_token_bitmask(device_logits, masked.to(device), masks.to(device))
    sampling.apply_token_bitmask(logits, masked, masks)
    assert torch.equal(device_logits.cpu(), logits)

    cutoff, device_cutoff = (
        sampling.compute_logit_thresholds(logits, SETTINGS),
        gpu.compute_logit_thresholds(device_logits, SETTINGS.to(device)),
    )
    assert torch.equal(logits.float() >= cutoff[:, None], logits.float() >= device_cutoff.cpu()[:, None])
    for cpu_threshold, device_threshold in (cutoff, device_cutoff), (None, None):
        tokens = gpu.sample_tokens(device_logits, SETTINGS.to(device), keys.to(device), device_threshold)
        assert tokens.tolist() == sampling.sample_tokens(logits, SETTINGS, keys, cpu_threshold).tolist()
