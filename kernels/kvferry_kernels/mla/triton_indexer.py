"""The GPU back end of the indexer. Scores pass through a fixed-size buffer, in one or more rounds.

CUDA graphs are captured for one round. A step that needs more is long enough to hide the launch overhead.

The sections of the layout:
  rounds  (first token, first job) of each round, and one entry that ends the last
  tokens  (key count, score offset, page offset)
  jobs    (first token, token count, first key, end key); the tokens are consecutive in one sequence
  pages   block ids
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.mla import triton_topk
from kvferry_kernels.mla.triton_cache import apply_interleaved_rope, get_row_pointer, load_rows
from kvferry_kernels.triton_utils import ragged
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, pdl_launch_and_wait

MAX_SCORES_PER_ROUND = 1 << 26
_TILE_TOKENS = 4
_TILE_KEYS = 64
_PROGRAMS_PER_SM = 2


class TritonIndexerMetadata(NamedTuple):
    backend: "TritonIndexerBackend"
    layout: torch.Tensor
    scores: torch.Tensor
    candidates: torch.Tensor
    num_rounds: int


class TritonIndexerBackend:
    def __init__(
        self,
        cache: torch.Tensor,
        top_k: int,
        max_context_length: int,
        round_scores: int = MAX_SCORES_PER_ROUND,
    ) -> None:
        """Each token selects `top_k` of its keys, of which it has at most `max_context_length`."""
        self._top_k, self._round_scores = top_k, round_scores
        self._metadata = TritonIndexerMetadata(
            self,
            cache.new_zeros(ragged.LAYOUT_BUFFER_INTS, dtype=torch.int32),
            # A round's last tile may start just below `round_scores`.
            cache.new_empty(
                round_scores + _TILE_TOKENS * (max_context_length + _TILE_KEYS), dtype=torch.int32
            ),
            triton_topk.allocate_candidates(top_k, cache.device),
            1,
        )

    def get_capture_metadata(self, num_tokens: int) -> list[TritonIndexerMetadata]:
        return [self._metadata]

    def build(self, spans: Sequence[QuerySpan]) -> TritonIndexerMetadata:
        span, index, keys = ragged.expand_spans(spans)
        pages, first_page = ragged.concat_block_tables(spans)
        first = np.flatnonzero(index % _TILE_TOKENS == 0)  # each tile's first token
        heights = np.diff(first, append=len(keys))
        widths = keys[first + heights - 1]
        widths[widths <= self._top_k] = 0  # All keys are selected, so none is scored.
        strides = ceil_div(widths, _TILE_KEYS) * _TILE_KEYS
        round_ids, offsets = np.divmod(ragged.exclusive_cumsum(heights * strides), self._round_scores)
        _, first_tiles, tile_rounds = np.unique(round_ids, return_index=True, return_inverse=True)
        work = np.add.reduceat(widths, first_tiles).clip(min=1)[tile_rounds]
        tile, begin, end = ragged.split_lengths(
            widths, widths * 2 * _PROGRAMS_PER_SM * get_num_sms() // work, _TILE_KEYS
        )
        token_tiles, row = ragged.expand_groups(heights)
        rounds = np.stack([first[first_tiles], tile.searchsorted(first_tiles)], 1)
        sections = {
            ragged.ROUNDS_OFFSET: np.append(rounds, [len(keys), len(tile)]),
            ragged.TOKENS_OFFSET: np.stack(
                [keys, offsets[token_tiles] + row * strides[token_tiles], first_page[span]], 1
            ),
            ragged.JOBS_OFFSET: np.stack([first[tile], heights[tile], begin, end], 1),
            ragged.PAGES_OFFSET: pages,
        }
        layout = ragged.upload_layout(self._metadata.layout, np.zeros(len(sections), np.int64), sections)
        return self._metadata._replace(layout=layout, num_rounds=len(rounds))

    def select_topk_slots(
        self,
        q: torch.Tensor,
        gates: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[TritonIndexerMetadata],
        selected: torch.Tensor,
    ) -> None:
        (_, layout, scores, candidates, rounds), cache = layer.metadata, layer.cache
        for index in range(rounds):
            indexer_scores_kernel[(_PROGRAMS_PER_SM * get_num_sms(),)](
                q, gates, cos_sin, positions, cache, layout, scores, index, cache.stride(0), cache.shape[1],
                *q.shape[1:], cos_sin.shape[1], _TILE_TOKENS, _TILE_KEYS, num_warps=4,
                num_stages=1 if q.dtype == torch.float32 else 5, **get_pdl_kwargs(),
            )  # fmt: skip
            triton_topk.select_topk(layout, index, scores, candidates, selected[: len(q)], cache.shape[1])


@triton.jit(do_not_specialize=["round_index"])
def indexer_scores_kernel(
    q_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    round_index: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    bounds = layout_ptr + tl.load(layout_ptr + ragged.ROUNDS_OFFSET) + 2 * round_index
    first, last = tl.load(bounds + 1), tl.load(bounds + 3)
    jobs = layout_ptr + tl.load(layout_ptr + ragged.JOBS_OFFSET)
    inputs = q_ptr, gates_ptr, cos_sin_ptr, positions_ptr, cache_ptr, layout_ptr, scores_ptr
    pdl_launch_and_wait(USE_PDL)
    for index in range(first + tl.program_id(0), last, tl.num_programs(0)):
        job = jobs + 4 * index
        if tl.load(job + 1) == 1:  # A single-token tile keeps a decode memory-bound.
            _score_tile(inputs, job, BLOCK_STRIDE, BLOCK_SIZE, HEADS, DIM, ROTARY, 1, TILE_KEYS)
        else:
            _score_tile(inputs, job, BLOCK_STRIDE, BLOCK_SIZE, HEADS, DIM, ROTARY, TILE_TOKENS, TILE_KEYS)


@triton.jit
def _score_tile(
    inputs: tl.tuple,
    job: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    q_ptr, gates_ptr, cos_sin_ptr, positions_ptr, cache_ptr, layout_ptr, scores_ptr = inputs
    LANES: tl.constexpr = triton.next_power_of_2(HEADS) if HEADS > 16 else 16
    first, height, end = tl.load(job), tl.load(job + 1), tl.load(job + 3)
    entries = layout_ptr + tl.load(layout_ptr + ragged.TOKENS_OFFSET) + 3 * first
    pages = layout_ptr + tl.load(layout_ptr + ragged.PAGES_OFFSET) + tl.load(entries + 2)
    lanes, tile_rows = tl.arange(0, TILE_TOKENS * LANES), tl.arange(0, TILE_TOKENS)
    tokens = first + tl.minimum(lanes // LANES, height - 1)
    rows = tokens * HEADS + tl.minimum(lanes % LANES, HEADS - 1)
    q = load_rows(q_ptr + rows[:, None] * DIM, DIM)
    q = apply_interleaved_rope(q, cos_sin_ptr + tl.load(positions_ptr + tokens)[:, None] * ROTARY, ROTARY).to(
        q.dtype
    )
    gates = tl.load(gates_ptr + rows, lanes % LANES < HEADS, 0.0).to(tl.float32)
    out = scores_ptr + tl.load(entries + 3 * tl.minimum(tile_rows, height - 1) + 1)
    for start in range(tl.load(job + 2), end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        key_indices = tl.minimum(keys, end - 1).to(tl.uint32)
        key_ptrs = get_row_pointer(
            cache_ptr, tl.load(pages + key_indices // BLOCK_SIZE), key_indices % BLOCK_SIZE, BLOCK_STRIDE, DIM
        )
        products = tl.dot(load_rows(key_ptrs[:, None], DIM).to(q.dtype), q.T, input_precision="ieee")
        scores = (tl.maximum(products, 0.0) * gates[None, :]).reshape(TILE_KEYS, TILE_TOKENS, LANES).sum(2)
        tl.store(
            out[None, :] + keys[:, None], triton_topk.to_sortable_int(scores), tile_rows[None, :] < height
        )
