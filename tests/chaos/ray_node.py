"""`ray start` for one node of a test's own network: DIRECTORY IP TOKEN_FILE [ARGUMENT ...]."""

import sys
from pathlib import Path

from kvferry.cluster.ray_node import start_node

directory, ip, token, *arguments = sys.argv[1:]
sizes = ["--num-cpus", "1", "--num-gpus", "0", "--object-store-memory", str(100 << 20)]
head = ["--no-monitor"] if "--head" in arguments and "--autoscaling-config" not in arguments else []
start_node(Path(directory), ip, Path(token), ["--temp-dir", directory, *head, *sizes, *arguments])
