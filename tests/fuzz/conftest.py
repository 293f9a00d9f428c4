import os
import random

import pytest


@pytest.fixture
def generate_rngs():
    """Use as `for rng in generate_rngs(100)`. FUZZ_SCALE multiplies the count; FUZZ_SEED sets the seed."""
    scale, seed = int(os.environ.get("FUZZ_SCALE", 1)), os.environ.get("FUZZ_SEED", "0")
    return lambda count: (random.Random(f"{seed}/{number}") for number in range(count * scale))
