"""Sampling of one token from each row of logits.

Sampling uses the Gumbel-max trick with noise that depends only on the row's 64-bit key and the token id,
so the result is the same on any worker and in any batch.
"""

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.sampling import triton_kernel as gpu


def apply_token_bitmask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """Set `logits[rows[i]]` to -inf for each token whose bit is clear in the int32 words `masks[i]`."""
    if logits.is_cuda:
        return gpu.apply_token_bitmask(logits, rows, masks)
    bits = np.unpackbits(masks.numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    logits[rows] = logits[rows].masked_fill_(torch.from_numpy(bits == 0), -torch.inf)


def compute_logit_thresholds(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """Return each row's lowest logit that passes top-k, then top-p, then min-p. Tied logits all pass.

    `settings` is float32 [rows, (temperature, top_k, top_p, min_p)].
    """
    if logits.is_cuda:
        return gpu.compute_logit_thresholds(logits, settings)
    result = torch.full(logits.shape[:1], -torch.inf)
    for i, (temperature, top_k, top_p, min_p) in enumerate(settings.tolist()):
        if temperature == 0:
            continue
        row = logits[i].float().numpy()
        kept = np.sort(np.partition(row, -int(top_k))[-int(top_k) :] if 0 < top_k < len(row) else row)[::-1]
        if top_k > 0 and not np.isnan(kept[-1]):
            kept = np.concatenate([kept[kept > kept[-1]], row[row == kept[-1]]])
        weights = np.exp((kept - kept[0]).astype(np.float64) / temperature)
        mass = weights.cumsum()
        last = int(np.searchsorted(mass, top_p * mass[-1])) if top_p < 1 else len(kept) - 1
        result[i] = float(kept[min(last, int(np.count_nonzero(weights >= min_p)) - 1)])
    return result


def sample_tokens(
    logits: torch.Tensor, settings: torch.Tensor, keys: torch.Tensor, cutoff: torch.Tensor | None
) -> torch.Tensor:
    """Return int32 token ids. `keys` is int32 [rows, 2]; a temperature of 0 is greedy."""
    if logits.is_cuda:
        return gpu.sample_tokens(logits, settings, keys, cutoff)
    scores = logits.float().numpy()
    all_ids = np.arange(scores.shape[1], dtype=np.uint32)
    tokens = np.empty(len(scores), np.int32)
    for i, (row, temperature) in enumerate(zip(scores, settings[:, 0].tolist(), strict=True)):
        ids = all_ids
        if temperature > 0:
            if cutoff is not None:
                kept = np.flatnonzero(~(row < cutoff[i].item()))
                ids, row = ids[kept], row[kept]
            noise = _gumbel_noise(ids, *keys[i].numpy().view(np.uint32))
            noise *= np.float32(temperature)
            row = np.add(row, noise, out=noise)
        tokens[i] = ids[row.argmax()]
    return torch.from_numpy(tokens)


def _gumbel_noise(ids: npt.NDArray[np.uint32], key_a: np.uint32, key_b: np.uint32) -> npt.NDArray[np.float32]:
    """Return -log(-log(1 - uniform)), computed in place because a row has the vocabulary's length."""
    bits = _hash_uint32(ids ^ key_a)
    bits += key_b
    x = _hash_uint32(bits).astype(np.float32)
    x += 0.5
    x *= -(2.0**-32)
    np.log1p(x.clip(2.0**-24 - 1, 0, out=x), out=x)
    np.log(np.negative(x, out=x), out=x)
    return np.negative(x, out=x)


def _hash_uint32(x: npt.NDArray[np.uint32]) -> npt.NDArray[np.uint32]:
    for shift, factor in (16, 0x7FEB352D), (15, 0x2C1B3C6D):
        x ^= x >> shift
        x *= np.uint32(factor)
    x ^= x >> 16
    return x
