"""What release 0.1.0 exposed or stored must still exist. The JSON files were collected from that release.

Its ledger and conversations are opened in tests/receipts/test_ledger.py and tests/gateway/test_storage.py.
"""

import json
from pathlib import Path

import pytest

from kvferry.core.config import CacheConfig
from kvferry.memory_server.layout import build_kv_cache_layout
from tests.compatibility.public_names import collect_public_names
from tests.support.family_registry import FAMILIES
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import read_tensors, write_tensors


def read_snapshot(name):
    return json.loads(Path(__file__).with_name(f"{name}-0.1.0.json").read_text())


RELEASED_KV_IDENTITIES = read_snapshot("kv-identities")


def compute_kv_identity_parts(directory, family):
    """Return the identity of a checkpoint of `family` whose weights are all zero."""
    FAMILIES[family](directory, family)
    write_tensors(directory, {name: tensor.zero_() for name, tensor in read_tensors(directory).items()})
    model = StandaloneModel(directory, dtype="float32")
    layout = build_kv_cache_layout(model.spec, CacheConfig(), model.device)
    return {"weights_digest": model.digest.hex(), "layout": layout.get_identity_string()}


async def test_public_names_still_exist():
    current_names = await collect_public_names()
    for kind, released_names in read_snapshot("public-names").items():
        assert released_names and set(released_names) - set(current_names[kind]) == set(), kind


@pytest.mark.parametrize("family", RELEASED_KV_IDENTITIES)
def test_kv_identity_is_unchanged(tmp_path, family):
    """A changed identity invalidates the disk tier. Only a change to a model's computation justifies it."""
    assert compute_kv_identity_parts(tmp_path, family) == RELEASED_KV_IDENTITIES[family]
