"""Start a cluster, print the receipt of one request, and stop it: a program for a network namespace."""

import json
import sys
from pathlib import Path

from tests.support.server import ServerProcess

with ServerProcess(Path(sys.argv[1]), sys.argv[2], "--prefill-at", "remote", "--kv-cache-gb", 0.01) as server:
    request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    reply = server.wait_until_ready().request_json("/v1/chat/completions", request)
    print(json.dumps(server.request_json(f"/v1/receipts/{reply['id']}")))
    sys.exit(server.stop())
