"""Validation of client grammars in a subprocess, before any other process compiles them.

llguidance resolves references recursively, so a long chain overflows the stack and kills the process.
A compilation also cannot be interrupted. The subprocess has a smaller stack than any worker thread.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_COMPILE_S = 10  # CPU time.
_MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 4 << 20
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarLimitError(Exception):
    """A grammar exceeded the time, stack or memory limit that the message names."""


class _CompilerProcess(threading.local):
    process: "subprocess.Popen[bytes] | None" = None  # It exits when its stdin closes.
    cpu_s = 0.0


_compiler_process = _CompilerProcess()


def get_cpu_time() -> float:
    """Return the CPU seconds used by this thread and by its compiler subprocess."""
    return time.thread_time() + _compiler_process.cpu_s


def find_grammar_error(grammar: str, tokenizer: LLTokenizer | None = None) -> str | None:
    """Return llguidance's error for `grammar` (one line of JSON), if any. May raise `GrammarLimitError`."""
    if _compiler_process.process is None or _compiler_process.process.poll() is not None:
        command = [sys.executable, "-P", __file__]
        pipe = subprocess.PIPE
        _compiler_process.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
    process = _compiler_process.process
    assert process.stdin and process.stdout
    process.stdin.write(grammar.encode() + b"\n")
    process.stdin.flush()
    if not (line := process.stdout.readline()):
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            raise GrammarLimitError(f"they take more than {MAX_COMPILE_S} s to compile")
        raise GrammarLimitError(
            "their rules or references chain too deeply, or take too much memory to compile"
        )
    error, cpu_s = json.loads(line)
    _compiler_process.cpu_s += cpu_s
    return _validate_grammar(grammar, tokenizer) if tokenizer else error and str(error)


def _validate_grammar(grammar: str, tokenizer: LLTokenizer | None = None) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, tokenizer, limits=_LIMITS)
    return messages[0] if failed else None


def _serve_requests() -> None:
    for line in sys.stdin.buffer:
        start_s = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
        print(json.dumps([_validate_grammar(line.decode()), time.process_time() - start_s]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve_requests).start()
