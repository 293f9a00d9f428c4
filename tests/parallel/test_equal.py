"""With several ranks, every model family gives transformers' logprobs on every code path of a worker."""

import os
from itertools import cycle, product

import pytest

from tests.support.family_checks import check_all_worker_paths
from tests.support.family_registry import FAMILIES
from tests.support.hybrid_models import save_hybrid_model
from tests.support.mla_models import add_mtp_layer, save_mla_model
from tests.support.tiny_models import load_reference_model, save_tiny_model

LENGTH = 81
SIZES = [(2, 2), (1, 2), (2, 1)]  # The tensor-parallel sizes of the prefill and decode workers.
CASES = list(product(FAMILIES, SIZES) if os.environ.get("KVFERRY_TEST_ALL") else zip(FAMILIES, cycle(SIZES)))


@pytest.mark.parametrize("family, ranks", CASES, ids=str)
async def test_two_ranks(tmp_path, family, ranks):
    """Expert parallelism is used if both workers have two ranks. Otherwise each expert's width is sharded."""
    FAMILIES[family](tmp_path, family)
    await check_all_worker_paths(tmp_path, LENGTH, ranks=ranks, model={"expert_parallel": ranks == (2, 2)})


async def test_more_ranks_than_kv_heads(tmp_path):
    """Each KV head is replicated on two ranks, while the recurrent state is sharded across all four."""
    save_hybrid_model(tmp_path, "qwen3_5_text", linear_num_key_heads=4)
    await check_all_worker_paths(tmp_path, LENGTH, ranks=(2, 4))


async def test_ranks_that_do_not_divide_each_other(tmp_path):
    save_tiny_model(tmp_path, "qwen3", num_attention_heads=6, num_key_value_heads=6, head_dim=16)
    await check_all_worker_paths(tmp_path, LENGTH, ranks=(3, 2))


async def test_drafts_from_the_mtp_layer(tmp_path):
    reference = load_reference_model(save_mla_model(tmp_path))
    add_mtp_layer(tmp_path)
    model = {"speculative_method": "mtp", "expert_parallel": True}
    await check_all_worker_paths(tmp_path, LENGTH, reference=reference, ranks=(1, 2), model=model)
