"""Injects faults into real workers. Python runs this module at start-up when it is on PYTHONPATH.

A file named `POINT.ACTION` in $CHAOS_TRIGGERS fires once, in the first worker to reach that point.
While a file named `delay-agents` exists there, Ray's agents block at start-up.
"""

import os
import signal
import sys
import threading
import time
from importlib.machinery import PathFinder

POISON_PRIORITY = 13  # A request with this priority kills any worker that schedules it.
_DIRECTORY = os.environ.get("CHAOS_TRIGGERS")


def _run_trigger(point):
    """Run the action of a trigger file for `point`. Return True if the caller should corrupt its data."""
    for name in os.listdir(_DIRECTORY):
        if name.startswith(f"{point}."):
            try:
                os.unlink(os.path.join(_DIRECTORY, name))
            except FileNotFoundError:
                continue
            action = name.partition(".")[2]
            if action == "wedge":
                threading.Event().wait()
            elif action != "damage":
                os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[action])
            return action == "damage"
    return False


def _install_faults():
    from kvferry.kv_transfer.nixl_agent import NixlAgent
    from kvferry.scheduler.scheduler import Scheduler

    schedule, read, write = Scheduler.schedule, NixlAgent.read, NixlAgent.write

    def schedule_with_faults(self):
        batch = schedule(self)
        for sequence in batch.sequences:
            if sequence.priority == POISON_PRIORITY:
                os.kill(os.getpid(), signal.SIGKILL)
            if sequence.sampling_params is None:
                _run_trigger("prefill")
            elif len(sequence.token_ids) > sequence.num_prompt_tokens + 10:
                _run_trigger("grammar" if sequence.sampling_params.constraint else "decode")
        return batch

    def read_with_faults(self, source, remote_block_ids, local_block_ids):
        if remote_block_ids == local_block_ids:  # This is the warm-up transfer.
            return read(self, source, remote_block_ids, local_block_ids)
        should_corrupt = _run_trigger("pull" if source.agent_metadata else "restore")
        result = read(self, source, remote_block_ids, local_block_ids)
        if should_corrupt:
            self.buffer[local_block_ids[0], 3] ^= 0x40
        return result

    def write_with_faults(self, *arguments):
        _run_trigger("spill")
        return write(self, *arguments)

    Scheduler.schedule, NixlAgent.read, NixlAgent.write = (
        schedule_with_faults,
        read_with_faults,
        write_with_faults,
    )


class _StartupImportHook:
    def find_spec(self, name, path, target=None):
        if name != "kvferry.worker.startup":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _install_faults())
        return spec


if _DIRECTORY:
    if any(word.endswith(("dashboard/agent.py", "runtime_env/agent/main.py")) for word in sys.orig_argv[:3]):
        while os.path.exists(os.path.join(_DIRECTORY, "delay-agents")):
            time.sleep(0.1)
    sys.meta_path.insert(0, _StartupImportHook())
