"""Checks the ignored keys of adapter_config.json against PEFT."""

import json
from dataclasses import fields

import peft
import pytest
import torch

from kvferry.core.config import LoraConfig, ModelConfig
from kvferry.core.lora import ADAPTER_CONFIG_FILE, RESTRICTED_KEYS, LoraAdapterFiles, PeftConfig
from kvferry.models.lora import LoraWeightPool
from kvferry.models.spec import load_model_spec
from tests.support.adapters import compute_token_logprobs, save_adapter
from tests.support.tiny_models import load_reference_model

METADATA_KEYS = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"}
MODULE_SELECTION_KEYS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"}
# These act only in training, on other layer types, or together with a restricted key.
INACTIVE_KEYS = {
    *("inference_mode", "lora_dropout", "runtime_config", "ensure_weight_tying", "fan_in_fan_out"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}


def test_every_key_that_peft_defines_is_classified():
    """Unknown keys are ignored, so a variant that a new PEFT release adds must be classified here."""
    handled_keys = {*RESTRICTED_KEYS, *PeftConfig.__struct_fields__}
    peft_keys = {field.name for field in fields(peft.LoraConfig)}
    assert peft_keys - handled_keys == METADATA_KEYS | MODULE_SELECTION_KEYS | INACTIVE_KEYS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "extra_keys",
    [
        {"unsloth_training_method": "lora", "unsloth_fixed": True, "trainer": {"epochs": 3}},
        {"bias": "lora_only", "fan_in_fan_out": True, "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "mica"},
    ],
)
def test_ignored_keys_do_not_change_the_result_in_peft(directory, tmp_path, extra_keys):
    token_ids = list(range(3, 20))
    expected = compute_token_logprobs(save_adapter(directory, tmp_path), token_ids)
    config = ModelConfig(path=str(directory), lora=LoraConfig(max_loras=1, max_lora_rank=8))
    device = torch.device("cpu")
    lora_pool = LoraWeightPool(load_model_spec(config, device), device)
    expected_packed = lora_pool.pack_adapter(LoraAdapterFiles.from_directory(tmp_path))

    config_path = tmp_path / ADAPTER_CONFIG_FILE
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | extra_keys))
    reloaded = peft.PeftModel.from_pretrained(load_reference_model(directory), tmp_path).eval()
    assert compute_token_logprobs(reloaded, token_ids) == pytest.approx(expected, abs=1e-5)
    assert torch.equal(lora_pool.pack_adapter(LoraAdapterFiles.from_directory(tmp_path)), expected_packed)
