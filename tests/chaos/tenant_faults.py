"""A second tenant floods the cluster. The traffic generator uses the admin key, and checks its replies."""

import http.client
import time
from contextlib import ExitStack, suppress

from tests.chaos.faults import FaultInjector
from tests.support.server import wait_until
from tests.support.tiny_models import VOCAB_SIZE

_FLOOD_KEY = "flood-key"
KEY_FLAGS = "--admin-key", "traffic-key", "--api-key", _FLOOD_KEY
_FLOOD_REQUEST = {"prompt": [5] * 20, "n": 128, "max_tokens": 900, "stream": True}
_FLOOD_VARIANTS = [
    {"ignore_eos": True},
    {"ignore_eos": True, "prompt": [6] * 1000, "max_tokens": 16, "priority": -100},
    {"ignore_eos": True, "logit_bias": dict.fromkeys(map(str, range(VOCAB_SIZE)), 1)},
    {"structured_outputs": {"grammar": 'start: e "§"\ne: e e | /[a-z ]/'}},
    {"structured_outputs": {"regex": "[ab]c{40000}"}},
]
_REQUIRED_REPLY_COUNT = 16
_TIMEOUT_S = 120


class TenantFaults(FaultInjector):
    def flood_from_another_tenant(self):
        """Replies keep finishing while five requests of 128 choices are open. Those are then aborted."""
        counts = self._traffic.counts
        with ExitStack() as responses:
            for variant in _FLOOD_VARIANTS:
                body = _FLOOD_REQUEST | variant | {"cache_salt": str(self._rng.random())}
                responses.enter_context(wait_until(lambda body=body: self._open_flood_request(body)))
            expected_count = counts["finished"] + _REQUIRED_REPLY_COUNT
            wait_until(lambda: self._traffic.failures or counts["finished"] >= expected_count, _TIMEOUT_S)

    def _open_flood_request(self, body):
        """Return None while the cluster is still recovering from an earlier fault."""
        with suppress(OSError, http.client.HTTPException):
            response = self._server.open_response("/v1/completions", body, _FLOOD_KEY)
            if response.status == 200:
                return response
            with response:
                assert response.status == 503, response.read()
        time.sleep(0.25)
        return None
