"""Incremental decoding of one choice's tokens into events."""

import codecs
from typing import Literal

from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.events import LOWEST_LOGPROB, ChatEvent, FinishEvent, Logprob, TokensEvent
from kvferry.chat.offsets import OffsetCounter
from kvferry.chat.parser import OutputShape, parse_reply
from kvferry.chat.request import GenerationRequest
from kvferry.chat.scanner import Delimiters, EndOfOutput, OutputScanner
from kvferry.chat.stops import StopFilter, compile_token_stops, remove_special_symbols
from kvferry.chat.tokenizer import ChatTokenizer
from kvferry.core.constraint import CONTENT_LOOP
from kvferry.core.errors import RequestError
from kvferry.core.messages import SamplingParams, SequenceOutput, TokenLogprobs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class OutputDecoder:
    """Decode one token at a time, so that the result does not depend on how outputs group the tokens."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        request: GenerationRequest,
        params: SamplingParams,
        shape: OutputShape,
        delimiters: Delimiters,
        choice: int,
    ) -> None:
        self.is_finished = False
        self.num_completion_tokens = 0
        self.num_reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._stop_token_ids = params.stop_token_ids
        self._reports_tokens = request.return_token_ids or request.logprobs is not None
        self._symbols = delimiters.by_token
        self._token_stops: dict[str, str] = {}
        if request.stop:
            token_stops = compile_token_stops(request.stop, tokenizer, tuple(self._symbols.items()))
            self._symbols, self._token_stops = token_stops.symbols, token_stops.by_encoding
        self._token_filter = StopFilter([*self._token_stops]) if self._token_stops else None
        self._offsets = OffsetCounter() if request.prompt is not None else None
        self._utf8 = _Utf8Decoder(errors="replace")
        # SentencePiece prepends a space that is not part of the text.
        is_verbatim = request.prompt is not None or request.continue_final_message or request.output_format
        self._strip_space = tokenizer.adds_space and not is_verbatim
        self._has_repetition = False
        self._token_stop_string: str | None = None
        self._events = EventBuffer(choice, [stop for stop in request.stop if stop])
        self._scanner = OutputScanner(delimiters)
        is_plain = shape.thinking == "off" and shape.tool_format is None
        self._parser = None if is_plain else parse_reply(self._scanner, self._events, shape)
        self._parse_text("")

    @property
    def num_calls(self) -> int:
        return self._events.num_calls

    def feed(self, output: SequenceOutput) -> list[ChatEvent]:
        """Return the events for `output`, or none once `is_finished`, which may precede its `finish`."""
        if self.is_finished:
            return []
        if output.finish == "error":
            raise RequestError(output.error or "generation failed", status=500, code="generation_failed")
        buffer, token_filter, num_tokens = self._events, self._token_filter, 0
        for token in output.token_ids:
            num_tokens += 1
            if token in self._stop_token_ids:
                break
            was_reasoning = buffer.in_reasoning
            if token_filter is None:
                self._parse_text(self._decode_token(token))
            else:
                self._parse_filtered_text(token_filter, self._decode_token(token))
            self.num_reasoning_tokens += was_reasoning or buffer.in_reasoning
            if self.is_finished:
                break
        self.num_completion_tokens += num_tokens
        if output.interventions and CONTENT_LOOP in output.interventions:
            self._has_repetition = True
        if self.is_finished or output.finish:
            self._emit_finish(
                is_truncated=not self.is_finished and (output.finish == "length" or self._has_repetition)
            )
        events, buffer.events = buffer.events, []
        if self._reports_tokens and num_tokens:
            ids = output.token_ids[:num_tokens]
            logprobs = list(map(self._build_logprob, ids, output.logprobs)) if output.logprobs else None
            events.insert(0, TokensEvent(buffer.choice_index, ids, logprobs))
        return events

    def _decode_token(self, token: int) -> str:
        if token in self._symbols:
            self._strip_space = False
            return self._utf8.decode(b"", final=True) + self._symbols[token]
        if token in self._tokenizer.special_ids:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def _parse_text(self, text: str) -> None:
        if self._parser is None:
            self._events.add_text(text)
        else:
            self._scanner.text += text
            try:
                next(self._parser)
            except (StopIteration, EndOfOutput):
                self.is_finished = True
        if self._events.stop_filter and self._events.stop_filter.matched_stop:
            self.is_finished = True

    def _parse_filtered_text(self, token_filter: StopFilter, text: str) -> None:
        self._parse_text(remove_special_symbols(token_filter.feed(text)))
        if self.is_finished or not (matched := token_filter.matched_stop):
            return
        self._token_stop_string = self._token_stops[matched]
        # A stop string that is one delimiter may be the closing tag that completes a call.
        if len(matched) == 1 and not self._events.in_reasoning:
            self._parse_text(matched)
        self._end_input()

    def _end_input(self) -> None:
        if not self.is_finished:
            self._scanner.has_ended = True
            pending_text = (
                remove_special_symbols(self._token_filter.pending_text) if self._token_filter else ""
            )
            self._parse_text(pending_text + self._utf8.decode(b"", final=True))
        self.is_finished = True

    def _emit_finish(self, is_truncated: bool) -> None:
        buffer = self._events
        self._end_input()
        buffer.flush_text()
        reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if buffer.num_calls else "stop"
        stop_string = buffer.stop_string or self._token_stop_string
        if buffer.in_call or (is_truncated and not stop_string):
            reason, stop_string = "length", None
        buffer.events.append(FinishEvent(buffer.choice_index, reason, stop_string))

    def _build_logprob(self, token: int, logprobs: TokenLogprobs) -> Logprob:
        def make_logprob(token: int, logprob: float, top: list[Logprob]) -> Logprob:
            return Logprob(token, self._tokenizer.token_bytes(token), max(LOWEST_LOGPROB, logprob), top)

        result = make_logprob(token, logprobs.logprob, [make_logprob(*pair, []) for pair in logprobs.top])
        if self._offsets:
            is_hidden = token in self._tokenizer.special_ids or token in self._stop_token_ids
            result.text_offset, _ = self._offsets.add_token(b"" if is_hidden else result.token)
        return result
