"""Integer arithmetic."""

import numpy as np
import numpy.typing as npt

IntArray = npt.NDArray[np.int64]


def ceil_div[T: (int, IntArray)](numerator: T, denominator: T | int) -> T:
    return -(-numerator // denominator)
