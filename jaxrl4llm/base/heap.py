"""The host's memory, which on a CPU is also the device's."""

import ctypes
import math
import sys
from collections.abc import Sequence

import numpy as np

_ALIGNMENT = 64


def aligned_floats(shape: Sequence[int]) -> np.ndarray:
    """Uninitialised, and placed so that a CPU device takes them without a copy."""
    size = math.prod(shape)
    room = np.empty(size + _ALIGNMENT // 4, np.float32)
    start = -room.ctypes.data % _ALIGNMENT // 4
    return room[start : start + size].reshape(shape)


def return_freed_memory() -> None:
    """glibc keeps what a cache or the compiler has freed, and then puts large arrays elsewhere."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
