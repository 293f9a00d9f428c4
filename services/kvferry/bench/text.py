"""Filler text with a given token count, generated without a tokenizer."""

from functools import lru_cache
from hashlib import shake_128

# One word per byte value. Each is common enough to be a single token after a space.
WORDS = """
act add age air all always among animal answer area around ask away back base bed before begin behind best
better between big bird black blue boat body book both box bring build call can car care carry case cause
center change check child city class clear close cold color come common cover cross cut dark day deep
develop direct dog door down draw drive dry during each early earth east end enough even every example eye
face fact fall family far farm fast feel few field figure fill final find fire first fish five follow food
foot force form four free friend front full game give gold good great green ground group grow half hand hard
head hear heat help high hold home horse hot hour house idea island just keep kind king know land large last
late lead learn leave left letter life light line list little live long look low machine main make many map
mark mean measure might mind minute money moon more morning move music name near need never new next night
north note number object often old only open order other over page paper part pass pattern people picture
piece place plan plant play point power problem pull question quick rain reach read ready real record red
rest right river road rock room round rule run same school sea second serve set shape ship short show side
simple size sleep slow small snow song sound south space stand star start state step stone story street
strong study sun table take
""".split()  # noqa: SIM905


@lru_cache(maxsize=4096)
def generate_filler_text(key: str, num_tokens: int) -> str:
    """Return `num_tokens` words. For equal `key`, a shorter text is a prefix of a longer one."""
    return " ".join([WORDS[byte] for byte in shake_128(key.encode()).digest(num_tokens)])
