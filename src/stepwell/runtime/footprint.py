"""Give back memory that a process needed only while it started."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

# A read-only mapping of LLVM's library, and its own pages. If it has none, the file can restore all of it.
_LLVM_MAPPING = re.compile(rb"^(\w+)-(\w+) r-[x-]p .*/libllvmlite\.so\n(?:[A-Z].*\n)*?Anonymous: +(\d+) kB", re.M)


def release_unused_memory() -> None:
    """Drop the pages of LLVM that linking has read, which are over 50 MB, and the free ones of the C heap."""
    if sys.platform != "linux":
        return
    library = ctypes.CDLL(None)
    with suppress(OSError):
        for first, last, own in _LLVM_MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
            if not int(own):
                start, stop = int(first, 16), int(last, 16)
                library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    if hasattr(library, "malloc_trim"):  # it is glibc's
        library.malloc_trim(0)
