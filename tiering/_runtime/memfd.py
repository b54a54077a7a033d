"""Files in memory that have no name in any filesystem."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """Create a file in memory, and return its descriptor.

    This calls libc, because builds of Python for old systems, such as conda-forge's, lack
    `os.memfd_create`.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"memfd_create: {os.strerror(number)}")
    return descriptor
