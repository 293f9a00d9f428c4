"""LoRA adapters saved by PEFT, which is also the reference implementation."""

import peft
import torch

from tests.support.tiny_models import load_reference_model


def save_adapter(model_directory, directory, *, seed=0, **config):
    """Save a random adapter and return the adapted model. `config` is passed to PEFT's `LoraConfig`."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(load_reference_model(model_directory), peft.LoraConfig(**defaults | config))
    model.save_pretrained(directory, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def compute_token_logprobs(reference, tokens):
    """Return the logprob of each token except the first."""
    logprobs = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    return logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()
