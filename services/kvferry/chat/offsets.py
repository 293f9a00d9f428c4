"""Character offsets of tokens in a text."""

import codecs
import unicodedata
from collections.abc import Iterable

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_DECOMPOSITION_LENGTH = 4  # code points that NFC may have composed into one


class OffsetCounter:
    """Counts the characters of a token sequence that is decoded as UTF-8."""

    def __init__(self) -> None:
        self._utf8 = _Utf8Decoder(errors="replace")
        self._char_count = 0

    def add_token(self, token_bytes: bytes) -> tuple[int, str]:
        """Return the index of the character that has the token's first byte, and the text it completes."""
        text = self._utf8.decode(token_bytes[:1])
        is_char_complete = bool(text) and not self._utf8.getstate()[0]
        offset = self._char_count + len(text) - is_char_complete
        text += self._utf8.decode(token_bytes[1:])
        self._char_count += len(text)
        return offset, text


def align_tokens(tokens: Iterable[bytes], text: str) -> list[int]:
    """Return each token's offset in `text`, which is the tokens' source or their decoding.

    A tokenizer may have added BOS, EOS or a space, stripped whitespace, or normalized characters.
    """
    counter, offsets = OffsetCounter(), []
    position = decoded_length = 0
    for token_bytes in tokens:
        decoded_offset, piece = counter.add_token(token_bytes)
        start, end = _find_piece(piece, text, position)
        offsets.append(min(start + decoded_offset - decoded_length, len(text)))
        position, decoded_length = end, decoded_length + len(piece)
    return offsets


def _find_piece(piece: str, text: str, start: int) -> tuple[int, int]:
    """Return the range of `text`, at or after `start`, that was tokenized as `piece`."""
    for candidate in (piece, piece.removeprefix(" ")):
        if text.startswith(candidate, start):
            return start, start + len(candidate)
    for end in range(start + 1, min(start + _MAX_DECOMPOSITION_LENGTH * len(piece), len(text)) + 1):
        if unicodedata.normalize("NFC", text[start:end]) == piece:
            return start, end
    if start == 0:  # BOS
        return 0, 0
    while start < len(text) and text[start].isspace() and not text.startswith(piece, start):
        start += 1
    return start, min(start + len(piece), len(text))
