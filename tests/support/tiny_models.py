"""Small random checkpoints saved by transformers, with a tokenizer and a template; no network."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = len(CONTROL_TOKENS) + 256 + 61
EOS = 2
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
FAMILIES = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 64}}


def save_tiny_model(directory, family="llama", *, seed=0, dtype=torch.float32, shard_size="1GB", **config):
    """Write a servable model directory and return its path. `config` overrides keys of config.json."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(family, **(TINY_CONFIG | FAMILIES.get(family, {}) | config))
    model = AutoModelForCausalLM.from_config(settings)
    generator = torch.Generator().manual_seed(seed)
    # The default initialization has unit norm weights, zero biases and nearly uniform attention, which
    # would hide errors in all three.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(float("norm" in name), 0.2, generator=generator)
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.data.normal_(0, gain * parameter.shape[-1] ** -0.5, generator=generator)
    model.to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    save_tiny_tokenizer(directory)
    return Path(directory)


def save_tiny_tokenizer(directory):
    """Save a byte-level ChatML tokenizer of VOCAB_SIZE tokens: control tokens, bytes and a few merges."""
    merges = [(first, second) for first in "Ġtaeinos" for second in "taeinosr"][:61]
    tokens = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(Path(directory) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROL_TOKENS[EOS],
        "chat_template": TEMPLATE,
    }
    (Path(directory) / "tokenizer_config.json").write_text(json.dumps(settings))


def load_reference_model(directory):
    """Load the model with transformers, in float32 on the CPU."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    if model.config.model_type == "glm_moe_dsa":  # transformers ignores `rms_norm_eps` in these norms
        for name, module in model.named_modules():
            if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                module.variance_epsilon = model.config.rms_norm_eps
    return model.eval().requires_grad_(False)


def compute_reference_logits(directory, tokens):
    """Return the [num_tokens, vocab_size] logits of the transformers model."""
    return load_reference_model(directory)(torch.tensor([list(tokens)])).logits[0]


def edit_config(directory, *, drop=(), **keys):
    path = Path(directory) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | keys))


def read_tensors(directory):
    return {name: tensor.clone() for name, tensor in load_file(Path(directory) / "model.safetensors").items()}


def write_tensors(directory, tensors):
    save_file(tensors, Path(directory) / "model.safetensors", metadata={"format": "pt"})


def convert_to_block_fp8(directory, *, skip=(), suffixes=("_proj.weight",)):
    """Quantize a checkpoint to FP8 with 128 x 128 block scales, and return all tensors dequantized."""
    stored, values = read_tensors(directory), read_tensors(directory)
    for name in [n for n in values if n.endswith(suffixes) and not any(part in n for part in skip)]:
        rows, columns = values[name].shape
        padded = torch.nn.functional.pad(values[name].float(), (0, -columns % 128, 0, -rows % 128))
        blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
        scales = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        stored[name] = (values[name] / scales).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = blocks
        values[name] = stored[name].float() * scales
    write_tensors(directory, stored)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_config(directory, quantization_config=quantization | {"activation_scheme": "dynamic"})
    return values
