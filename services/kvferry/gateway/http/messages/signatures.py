"""A thinking block's `signature`, which carries omitted reasoning to the next turn. It is not encrypted."""

from base64 import b64decode, b64encode

_PREFIX = "kvferry1:"


def encode_signature(reasoning: str) -> str:
    return _PREFIX + b64encode(reasoning.encode()).decode()


def decode_signature(signature: str) -> str:
    """Return the reasoning in `signature`, or "" if this server did not write it."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
