"""Drafts from the MTP layer. transformers does not load that layer, so this file has its own reference."""

import copy
import random
from functools import partial

import pytest
import torch

from kvferry.core.config import ModelConfig
from kvferry.core.errors import StartupError
from kvferry.spec_decode.mtp import MtpProposer
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.family_checks import check_all_worker_paths
from tests.support.mla_models import MTP_LAYER_PREFIX, add_mtp_layer, save_mla_model
from tests.support.tiny_models import edit_config, load_reference_model, write_tensors


@pytest.fixture(autouse=True)
def _enable_mtp(monkeypatch):
    monkeypatch.setattr("tests.support.workers.ModelConfig", partial(ModelConfig, speculative_method="mtp"))


create_harness = partial(EngineHarness, speculative_method="mtp")


def compute_reference_drafts(reference, tensors, tokens, depth, reuses_topk):
    """Return the greedy draft tokens after `tokens`, and their probabilities."""
    block = copy.deepcopy(reference.model)
    block.layers = block.layers[2:3]
    block.norm.weight.copy_(tensors[f"{MTP_LAYER_PREFIX}.shared_head.norm.weight"])
    if reuses_topk:
        first = len(tokens) - 1
        block.layers[0].self_attn.indexer.register_forward_hook(
            lambda module, inputs, indices: indices[:, torch.arange(indices.shape[1]).clamp(max=first)]
        )

    def apply_norm(name, x):
        return torch.rms_norm(
            x, x.shape[-1:], tensors[f"{MTP_LAYER_PREFIX}.{name}.weight"], reference.config.rms_norm_eps
        )

    ids, probabilities = torch.tensor(tokens), []
    states = reference.model(ids[None, :-1]).last_hidden_state[0]
    for _ in range(depth):
        joined = torch.cat([apply_norm("enorm", block.embed_tokens(ids[1:])), apply_norm("hnorm", states)], 1)
        x = torch.nn.functional.pad(joined @ tensors[f"{MTP_LAYER_PREFIX}.eh_proj.weight"].T, (0, 0, 1, 0))
        state = block(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
        probability, token = reference.lm_head(state).softmax(1).max(1)
        ids, states = torch.cat([ids, token]), torch.cat([states, state])
        probabilities.append(probability.item())
    return ids[len(tokens) :].tolist(), probabilities


@pytest.mark.parametrize("family, reuses_topk", [("glm_moe_dsa", True), ("deepseek_v3", False)])
async def test_drafts_match_the_reference_on_every_path(tmp_path, monkeypatch, family, reuses_topk):
    """The previous hidden state is exact after a transfer, a cache hit, a restore and rejected drafts."""
    reference = load_reference_model(save_mla_model(tmp_path, family))
    tensors = add_mtp_layer(tmp_path)
    tensors[f"{MTP_LAYER_PREFIX}.shared_head.norm.weight"] *= 4  # Makes drafts probable enough to verify.
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, index_share_for_mtp_iteration=reuses_topk)
    drafts, prepare_drafts = [], MtpProposer.prepare_drafts

    async def record_drafts(proposer):
        await prepare_drafts(proposer)
        for sequence, (position, tokens, probabilities) in proposer._drafts.items():
            if position - sequence.num_prompt_tokens in (0, 7):
                drafts.append((sequence.token_ids[:position].tolist(), tokens, probabilities))

    monkeypatch.setattr(MtpProposer, "prepare_drafts", record_drafts)
    await check_all_worker_paths(tmp_path, length=81, reference=reference)
    assert len(drafts) >= 6
    for context, tokens, probabilities in drafts:
        assert (tokens, pytest.approx(probabilities, abs=2e-3)) == compute_reference_drafts(
            reference, tensors, context, 3, reuses_topk
        )


@pytest.fixture(scope="module")
def counting_model(tmp_path_factory):
    """A model that predicts the next higher token id, with an MTP layer that predicts the same."""
    directory = save_mla_model(tmp_path_factory.mktemp("counting"))
    tensors = add_mtp_layer(directory)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
            tensor.zero_()
        elif name.endswith(("model.norm.weight", "enorm.weight", "shared_head.norm.weight")):
            tensor.fill_(1)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    tensors[f"{MTP_LAYER_PREFIX}.eh_proj.weight"] = torch.eye(128, 256)
    write_tensors(directory, tensors)
    return directory


@pytest.mark.parametrize("overlap, sampling", [(True, {}), (False, {"temperature": 1.5, "seed": 3})])
async def test_correct_drafts_are_accepted_and_preserve_outputs(counting_model, overlap, sampling):
    baseline, speculative = (
        create_harness(counting_model, num_speculative_tokens=0),
        create_harness(counting_model, overlap=overlap),
    )
    prompts = [5, 9, 20], [7, 100]
    expected = await baseline.generate(*prompts, max_tokens=41, **sampling)
    assert await speculative.generate(*prompts, max_tokens=41, **sampling) == expected
    stats = speculative.engine.stats
    # A sampled output repeats some tokens by probability, which causes wrong n-gram drafts.
    assert stats.accepted_tokens >= (0.8 if sampling else 1) * stats.drafted_tokens > 40
    assert stats.steps < baseline.engine.stats.steps / (2 if sampling else 3)


async def test_drafts_with_preemption_preserve_outputs_and_leak_no_blocks(counting_model):
    rng = random.Random(0)
    prompts = [make_random_prompt(rng, rng.randint(1, 40)) for _ in range(4)]
    harness = create_harness(counting_model, num_blocks=10, overlap=True, max_num_batched_tokens=16)
    expected = await create_harness(counting_model, num_speculative_tokens=0).generate(
        *prompts, max_tokens=50
    )
    assert await harness.generate(*prompts, max_tokens=50) == expected
    assert harness.engine.scheduler.num_preemptions > 0


def test_model_without_mtp_layer_is_rejected(tmp_path):
    save_mla_model(tmp_path)
    with pytest.raises(StartupError, match=f"{MTP_LAYER_PREFIX}.enorm.weight"):
        create_harness(tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match="--speculative-method mtp"):
        create_harness(tmp_path)
