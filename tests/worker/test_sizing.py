import torch

from kvferry.core.config import CacheConfig, ModelConfig
from kvferry.memory_server import sizing
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.spec import load_model_spec
from tests.support.tiny_models import save_tiny_model


def test_gpu_reserves_activation_memory_for_larger_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "get_available_bytes", lambda *_: 8 * sizing.GIB)
    gpu, cache = torch.device("cuda"), CacheConfig()
    spec = load_model_spec(ModelConfig(path=str(save_tiny_model(tmp_path))), torch.device("cpu"))
    layout = build_kv_cache_layout(spec, cache, gpu)
    default_num_blocks, reduced_num_blocks = (
        sizing.compute_kv_cache_size(spec, layout, cache, gpu, 2, tokens)[0] for tokens in (None, 32768)
    )
    activations = (32768 - 8192) * spec.architecture.peak_activation_size * spec.dtype.itemsize
    assert (default_num_blocks - reduced_num_blocks) * layout.block_bytes > 2 * activations
