"""Quantized checkpoints: loaded values, format detection, sharding and error messages."""

import json
import random
import shutil

import pytest
import torch

from kvferry.core.config import CacheConfig
from kvferry.core.errors import StartupError
from kvferry.device.runtime import get_local_device
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.model_loader.checkpoint import Checkpoint
from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.linear.weights import dequantize
from tests.models.test_loading import read_model_spec
from tests.models.test_logits import TOKENS, compute_relative_error
from tests.models.test_moe import DEVICES, QWEN_MOE_CONFIG, fuse_experts
from tests.support.family_checks import check_all_worker_paths
from tests.support.quantized import (
    FP8_ACTIVATION_FORMATS,
    FP8_DTYPE,
    QUANTIZATION_CONFIGS,
    QUANTIZATION_FORMATS,
    load_quantized_reference,
    quantize_checkpoint,
)
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import (
    compute_reference_logits,
    edit_config,
    read_tensors,
    save_tiny_model,
    write_tensors,
)

DENSE_MLP = "model.layers.0.mlp"
UP_PROJ = "model.layers.1.mlp.experts.5.up_proj.weight"
# With FP8 activations, float32 noise can flip the rounding of one element, which changes the rounding of
# later tokens. A GPU also leaves steps of one or two tokens unrounded, so its bounds are wider.
FP8_MAX_RELATIVE_ERROR = {"cpu": 0.04, "cuda": 0.15}
FP8_MAX_LOGPROB_ERROR = {"cpu": 0.2, "cuda": 0.5}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Save a dense layer and an MoE layer that selects every expert, so rounding cannot change routing."""
    keys = QWEN_MOE_CONFIG | {"num_experts_per_tok": 8, "mlp_only_layers": [0], "intermediate_size": 320}
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **keys)


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quant_format", QUANTIZATION_FORMATS)
def test_format_matches_transformers_and_stays_quantized(directory, device, quant_format):
    skip = ["1.self_attn.o_proj"]
    values = quantize_checkpoint(directory, quant_format, skip=skip)
    standalone = StandaloneModel(directory, device)
    experts = standalone.model.layers[1].mlp.experts
    assert experts.down.data.dtype == (torch.uint8 if "nvfp4" in quant_format else FP8_DTYPE)
    names = [
        f"model.layers.1.mlp.experts.{i}.{part}_proj.weight" for i in range(8) for part in ("gate", "up")
    ]
    torch.testing.assert_close(dequantize(experts.gate_up).cpu(), torch.cat([values[name] for name in names]))

    edit_config(directory, drop=["quantization_config"])
    detected = StandaloneModel(directory, device).model
    assert torch.equal(dequantize(detected.layers[1].mlp.experts.down), dequantize(experts.down))
    down = dequantize(detected.layers[0].mlp.down_proj).cpu()
    torch.testing.assert_close(down, values[f"{DENSE_MLP}.down_proj.weight"])

    write_tensors(directory, values)
    expected = load_quantized_reference(directory, quant_format, skip)(torch.tensor([TOKENS])).logits[0]
    tolerance = FP8_MAX_RELATIVE_ERROR[device] if quant_format in FP8_ACTIVATION_FORMATS else 1e-3
    assert compute_relative_error(standalone.compute_logits(TOKENS), expected) < tolerance


@pytest.mark.parametrize("quant_format", FP8_ACTIVATION_FORMATS)
def test_fp8_activations_match_the_reference_exactly_on_most_short_prompts(original, directory, quant_format):
    """Few short prompts contain an element whose rounding flips, so the median has the float32 bound."""
    reference_directory = shutil.copytree(original, directory.parent / "reference")
    write_tensors(reference_directory, quantize_checkpoint(directory, quant_format))
    standalone, reference = (
        StandaloneModel(directory),
        load_quantized_reference(reference_directory, quant_format),
    )
    errors = [
        (standalone.compute_logits(prompt.tolist()) - reference(prompt[None]).logits[0]).abs().max()
        for prompt in torch.tensor(TOKENS).split(5)
    ]
    assert torch.stack(errors).median() < 1e-4


@pytest.mark.parametrize("quant_format", QUANTIZATION_FORMATS)
async def test_all_worker_paths(original, directory, quant_format):
    reference_directory = shutil.copytree(original, directory.parent / "reference")
    write_tensors(reference_directory, quantize_checkpoint(directory, quant_format))
    tolerance = (
        FP8_MAX_LOGPROB_ERROR[get_local_device().type] if quant_format in FP8_ACTIVATION_FORMATS else 2e-3
    )
    await check_all_worker_paths(
        directory, 80, tolerance, load_quantized_reference(reference_directory, quant_format)
    )


@pytest.mark.parametrize("quant_format", QUANTIZATION_FORMATS)
def test_any_shard_matches_the_full_tensor(directory, quant_format):
    full_tensor = quantize_checkpoint(directory, quant_format)[f"{DENSE_MLP}.down_proj.weight"]
    precision, checkpoint, rng = read_model_spec(directory).precision, Checkpoint(directory), random.Random(0)
    for _ in range(10):
        rows = [range(*sorted(rng.sample(range(129), 2))) for _ in range(2)]
        columns = range(*sorted(rng.sample([0, 128, 256, 320], 2)))
        parameters = ParameterProvider(precision)
        parameters.get_linear(DENSE_MLP, ShardSpec(320, (columns,)), down_proj=ShardSpec(128, tuple(rows)))
        (parameter,) = parameters.requested
        tensors = {name: torch.empty(s, dtype=t) for name, (s, t) in parameter.get_shapes().items()}
        parameter.load(checkpoint, tensors)
        expected = full_tensor[[*rows[0], *rows[1]]][:, list(columns)]
        torch.testing.assert_close(dequantize(parameter.to_linear_weight(*tensors.values())), expected)


@pytest.mark.parametrize(("quant_format", "group"), [("block", 128), ("nvfp4", 16)])
def test_shard_that_splits_a_scale_group_is_rejected(directory, quant_format, group):
    quantize_checkpoint(directory, quant_format)
    with pytest.raises(StartupError, match=f"down_proj.weight has a scale for each {group} columns"):
        ParameterProvider(read_model_spec(directory).precision).get_linear(
            DENSE_MLP, ShardSpec.for_rank(320, 1, 8), down_proj=128
        )


def test_fused_fp8_experts(directory):
    quantize_checkpoint(directory, "channel")
    expected = StandaloneModel(directory).compute_logits(TOKENS)
    fuse_experts(directory, suffixes=["", "_scale"])
    assert torch.equal(StandaloneModel(directory).compute_logits(TOKENS), expected)


def test_hf_quant_config_file_is_read(directory):
    (directory / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(StartupError, match="W4A8_AWQ"):
        read_model_spec(directory)


def test_fp8_cache_is_rejected_only_if_calibrated_values_exceed_its_range(directory):
    quantize_checkpoint(directory, "tensor")
    fp8_cache = CacheConfig(kv_cache_dtype="fp8"), torch.device("cpu")
    shapes, attention = read_model_spec(directory).get_tensor_specs(), "model.layers.0.self_attn"
    extra = {f"{attention}.{name}": torch.tensor(1.0) for name in ("k_proj.k_scale", "v_scale")}
    write_tensors(directory, read_tensors(directory) | extra)
    assert read_model_spec(directory).get_tensor_specs() == shapes
    assert build_kv_cache_layout(read_model_spec(directory), *fp8_cache).dtype == FP8_DTYPE
    write_tensors(directory, read_tensors(directory) | {f"{attention}.k_proj.k_scale": torch.tensor(2.0)})
    with pytest.raises(StartupError, match="k_proj.k_scale implies values up to 896"):
        build_kv_cache_layout(read_model_spec(directory), *fp8_cache)


def make_compressed_tensors_config(*inputs):
    (group,) = QUANTIZATION_CONFIGS["channel"]["config_groups"].values()
    groups = {str(i): group | {"input_activations": each} for i, each in enumerate(inputs)}
    return QUANTIZATION_CONFIGS["channel"] | {"config_groups": groups}


def make_mixed_precision_config(*algorithms):
    layers = {name: {"quant_algo": name} for name in algorithms}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_inputs_are_quantized_only_if_the_config_or_the_flag_requires_it(directory):
    quantize_checkpoint(directory, "channel")
    fp8, digests = {"num_bits": 8, "type": "float"}, {}
    for settings, flag, quantizes_input in [
        (None, None, False),
        (make_compressed_tensors_config(None), None, False),
        (make_compressed_tensors_config(None), "fp8", True),
        (make_compressed_tensors_config(fp8), None, True),
        (make_compressed_tensors_config(fp8, None), None, False),
        (make_mixed_precision_config("FP8", "NVFP4"), None, True),
        (make_mixed_precision_config("FP8", "FP8_PB_WO"), None, False),
    ]:
        edit_config(directory, quantization_config=settings)
        standalone = StandaloneModel(directory, quantization=flag)
        assert standalone.model.layers[1].mlp.experts.down.quantizes_input == quantizes_input
        assert digests.setdefault(standalone.digest, quantizes_input) == quantizes_input


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quant_format", ["channel", "nvfp4"])
def test_quantized_lm_head(directory, device, quant_format):
    values = quantize_checkpoint(directory, quant_format, suffix="lm_head.weight")
    standalone = StandaloneModel(directory, device)
    assert standalone.model.lm_head.data.itemsize == 1
    edit_config(directory, drop=["quantization_config"])
    write_tensors(directory, values)
    assert (
        compute_relative_error(standalone.compute_logits(TOKENS), compute_reference_logits(directory, TOKENS))
        < 1e-3
    )


@pytest.mark.parametrize(
    ("quant_format", "change", "message"),
    [
        ("tensor", {UP_PROJ: None}, f"lacks tensor {UP_PROJ}$"),
        ("tensor", {f"{UP_PROJ}_scale": None}, f"lacks tensor {UP_PROJ}_scale$"),
        (
            "channel",
            {f"{UP_PROJ}_scale": torch.ones(63, 1)},
            rf"{UP_PROJ}_scale has shape \[63, 1\].*\[64, 1\]",
        ),
        (
            "channel",
            {f"{UP_PROJ}_scale": torch.full((64, 1), torch.nan)},
            f"{UP_PROJ} has a scale that is not finite",
        ),
        (
            "channel",
            {f"{UP_PROJ}_zero_point": torch.ones(64, 1)},
            f"does not use tensor {UP_PROJ}_zero_point",
        ),
        (
            "block",
            {f"{UP_PROJ}_scale_inv": torch.ones(2, 2)},
            rf"{UP_PROJ}_scale_inv has shape \[2, 2\].*\[1, 1\]",
        ),
        ("block", {UP_PROJ: torch.ones(64, 128)}, f"{UP_PROJ} should be FP8"),
        ("nvfp4", {f"{UP_PROJ}_scale_2": None}, f"lacks tensor {UP_PROJ}_scale_2"),
        (
            "nvfp4",
            {UP_PROJ: torch.ones(64, 128, dtype=torch.uint8)},
            rf"{UP_PROJ} has shape \[64, 128\].*\[64, 64\]",
        ),
        ("nvfp4", {f"{UP_PROJ}_scale": torch.ones(64, 8)}, f"{UP_PROJ}_scale is torch.float32"),
        ("nvfp4 packed", {f"{UP_PROJ}_packed": None}, f"lacks tensor {UP_PROJ}_packed"),
        (
            "nvfp4 packed",
            {f"{UP_PROJ}_global_scale": torch.zeros(1)},
            f"{UP_PROJ} has .* a global scale of zero",
        ),
        (
            "nvfp4 packed",
            {f"{DENSE_MLP}.down_proj.weight_packed": None},
            "lacks tensor .*down_proj.weight_packed",
        ),
    ],
)
def test_invalid_tensor_is_named_in_the_error(directory, quant_format, change, message):
    quantize_checkpoint(directory, quant_format)
    write_tensors(directory, {k: v for k, v in (read_tensors(directory) | change).items() if v is not None})
    with pytest.raises(StartupError, match=message):
        StandaloneModel(directory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, "MXFP4"),
        (QUANTIZATION_CONFIGS["channel"] | {"format": "pack-quantized"}, "pack-quantized"),
        (
            QUANTIZATION_CONFIGS["channel"] | {"config_groups": {"mlp": {"weights": {"type": "int"}}}},
            "mlp has 8-bit int",
        ),
        (QUANTIZATION_CONFIGS["channel"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
    ],
)
def test_unsupported_method_is_named_in_the_error(directory, settings, message):
    edit_config(directory, quantization_config=settings)
    with pytest.raises(StartupError, match=message):
        read_model_spec(directory)
