"""Compiles llguidance grammars, and wraps their matchers so that masks are fast and correct.

Computing a mask traverses a trie of the whole vocabulary, unless one of two optimizations applies. A *slice*
is a regex whose tokens are all allowed at once if the grammar accepts every match of it. A matcher also
caches its last mask while its lexer state and its number of lexemes are unchanged.
"""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from weakref import WeakSet

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from kvferry.core.tokenizer_utils import load_grammar_tokenizer

_MAX_CACHED_GRAMMARS = 128
# The number of matchers that one compilation serves concurrently, and in total.
_MAX_CONCURRENT_MATCHERS, _MAX_COMPILATION_USES = 8, 256
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # Errors are logged, so they must not quote the output.
_NO_ROLLBACK_PATTERN = re.compile(r"(stop|max_tokens)(\s|\\[tnr])*=")  # Lark options that prevent rollback.


def _make_repeat_patterns(prefix: str, *limits: int) -> list[str]:
    return [f"{prefix}{{1,{limit}}}" for limit in limits]


# Slices that overlap without nesting slow each other down, so there are two sets.
_WHITESPACE_PATTERN, _STRING_CHAR_PATTERN = r"[\x20\x0A\x0D\x09]+", r'[^"\\\x00-\x1F\x7F]'
_LENGTH_SLICES = [
    _WHITESPACE_PATTERN,
    *_make_repeat_patterns(_STRING_CHAR_PATTERN, 2, 4, 6, 8, 10, 13, 16, 30),
    f"{_STRING_CHAR_PATTERN}+",
]
_WORD_SLICES = [
    _WHITESPACE_PATTERN,
    *_make_repeat_patterns(_STRING_CHAR_PATTERN, 30),
    f"{_STRING_CHAR_PATTERN}+",
    *_make_repeat_patterns("[A-Za-z0-9 ]", 30),
    *_make_repeat_patterns(" [A-Za-z]", 10, 20),
    *_make_repeat_patterns("[A-Za-z]", 4, 8, 12, 20),
]


class GrammarError(ValueError):
    """A request's grammar is invalid, or exceeds llguidance's limits."""


class _ThreadState(threading.local):
    executor: LLExecutor | None = None  # Each thread has its own, so that none waits for another.


_thread_state = _ThreadState()


def _consume_without_gil(state: LLMatcher, token: int, tokenizer: LLTokenizer) -> None:
    """llguidance releases the GIL only for two or more matchers, so a failed one is added as padding."""
    executor = _thread_state.executor = _thread_state.executor or LLExecutor(1)
    executor.consume_token_par([(state, token), (LLMatcher(tokenizer, "{", log_level=0), token)])


class GrammarMatcher:
    """The position of one sequence's output in its grammar."""

    def __init__(self, grammar: str, initial_state: LLMatcher, lock_id: int, tokenizer: LLTokenizer) -> None:
        self.state = initial_state.deep_copy()
        self.lock_id = lock_id  # Matchers with equal ids cannot run concurrently.
        self._tokenizer = tokenizer
        self.supports_rollback = not _NO_ROLLBACK_PATTERN.search(grammar)
        # In text that ends with a tag at the start of a line, slices do not apply, and each line would evict
        # the cached mask twice. A second matcher therefore computes the masks at the starts of lines.
        self._uses_line_start_matcher = "[lazy]" in grammar
        self._line_start_matcher: LLMatcher | None = None
        self._line_start_backlog: list[int] = []
        self._is_at_line_start = False

    def accept_token(self, token: int, release_gil: bool = False) -> None:
        if release_gil:
            _consume_without_gil(self.state, token, self._tokenizer)
            self._line_start_matcher, self._line_start_backlog = None, []  # Catching up would hold the GIL.
        else:
            self.state.consume_token(token)
        self._is_at_line_start = self._uses_line_start_matcher and self._tokenizer.decode_bytes(
            [token]
        ).endswith(b"\n")
        if self._line_start_matcher is not None:
            self._line_start_backlog.append(token)

    def get_mask_matcher(self) -> LLMatcher:
        """Return the matcher that most likely has the next mask cached."""
        if not self._is_at_line_start:
            return self.state
        if self._line_start_matcher is None:
            self._line_start_matcher = self.state.deep_copy()
        elif self._line_start_backlog:
            self._line_start_matcher.consume_tokens(self._line_start_backlog)
            self._line_start_backlog.clear()
        return self._line_start_matcher

    def get_draft_matcher(self) -> LLMatcher:
        """Return a matcher to advance by drafts and roll back. The caller must then recompute its next mask.

        llguidance 1.9 keeps the last draft's mask cached after a rollback, and would return it for any text
        with the same number of lexemes. Computing another mask evicts it, unless that mask has forced bytes.
        """
        return self.state.deep_copy() if self.state.compute_ff_bytes() else self.state


@dataclass
class _CompiledGrammar:
    """Copies of `initial_state` share one lexer. That saves work, but it has one lock and only grows."""

    initial_state: LLMatcher
    matchers: WeakSet[GrammarMatcher] = field(default_factory=WeakSet)
    num_uses: int = 0
    lock_id: int = field(default_factory=count().__next__)


class GrammarCompiler:
    """A thread-safe compiler with an LRU cache of compiled grammars."""

    def __init__(self, directory: Path, vocab_size: int) -> None:
        self.tokenizer = load_grammar_tokenizer(directory, vocab_size, _LENGTH_SLICES)
        self._word_tokenizer = self.tokenizer.with_slices(_WORD_SLICES)
        self._lock = threading.Lock()
        self._compiled: OrderedDict[tuple[bytes, str], list[_CompiledGrammar]] = OrderedDict()

    def create_matcher(self, grammar: str, root_hash: bytes, is_private: bool = False) -> GrammarMatcher:
        """A matcher with `is_private` shares its lock with no other, so the calling thread may advance it."""
        if is_private:
            return self._clone_matcher(grammar, self._compile(grammar))
        with self._lock:
            compilations = self._compiled[root_hash, grammar] = self._compiled.pop((root_hash, grammar), [])
            if len(self._compiled) > _MAX_CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
            compilations[:] = [c for c in compilations if c.num_uses < _MAX_COMPILATION_USES]
            if available := next(
                (c for c in compilations if len(c.matchers) < _MAX_CONCURRENT_MATCHERS), None
            ):
                return self._clone_matcher(grammar, available)
        compilation = self._compile(grammar)
        with self._lock:
            compilations.append(compilation)
            return self._clone_matcher(grammar, compilation)

    def _compile(self, grammar: str) -> _CompiledGrammar:
        accepts_most_characters = "%json" in grammar or "[^" in grammar
        tokenizer = self.tokenizer if accepts_most_characters else self._word_tokenizer
        initial_state = LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        initial_state.compute_bitmask()  # Copies inherit the cached mask, so no step computes a first mask.
        if initial_state.is_error():
            raise GrammarError(f"the grammar does not compile: {initial_state.get_error()[:500]}")
        return _CompiledGrammar(initial_state)

    def _clone_matcher(self, grammar: str, compilation: _CompiledGrammar) -> GrammarMatcher:
        matcher = GrammarMatcher(grammar, compilation.initial_state, compilation.lock_id, self.tokenizer)
        compilation.matchers.add(matcher)
        compilation.num_uses += 1
        return matcher
