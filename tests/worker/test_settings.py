"""Tests reading the JSON files of a model directory."""

import pytest

from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import read_eos_token_ids


@pytest.mark.parametrize("content", [b"[2]", b"null", b"{", None])
def test_error_names_the_invalid_file(tmp_path, content):
    assert read_eos_token_ids(tmp_path, {}) == ()
    path = tmp_path / "generation_config.json"
    if content is None:
        path.mkdir()
    else:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        read_eos_token_ids(tmp_path, {})
