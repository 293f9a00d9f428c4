"""Replacing pods of a running release."""

import pytest

from tests.deploy.test_pods import run_trial


@pytest.mark.manual
def test_a_stream_survives_its_worker_pod_and_a_gateway_joins_a_new_head(tmp_path):
    run_trial(tmp_path, "--replace-pods")
