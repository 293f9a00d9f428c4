from tests.support.family_checks import check_all_worker_paths
from tests.support.tiny_models import save_tiny_model


async def test_dense_family_passes_all_worker_paths(tmp_path):
    await check_all_worker_paths(save_tiny_model(tmp_path, "qwen3"))
