"""The process resources that the CPU kernel uses: the framework's OpenMP pool, and huge pages."""

import ctypes
import mmap
import multiprocessing
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

HUGE_PAGE_BYTES = 2 << 20
HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
PF_FORKNOEXEC = 0x40  # among the process flags that Linux shows in /proc


def _detect_fork() -> bool:
    """Whether this process was forked before this module could register its fork handler."""
    status = Path("/proc/self/stat")
    if not status.exists():
        return multiprocessing.parent_process() is not None
    return bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & PF_FORKNOEXEC)


# An OpenMP pool does not survive a fork: a parallel region in the child would deadlock.
is_forked = _detect_fork()


def _record_fork() -> None:
    global is_forked
    is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


class OpenMPFunctions(NamedTuple):
    """Function addresses, which are 0 if the framework has no OpenMP runtime."""

    parallel: int = 0
    get_thread_index: int = 0
    get_thread_count: int = 0


@cache
def find_openmp_functions(library: str) -> OpenMPFunctions:
    """Look up the OpenMP runtime that `library` links to.

    The kernel runs on the framework's pool. A second pool would compete with its threads, which
    spin after each operation, and starting Numba's pool would change global state.
    """
    runtime = ctypes.CDLL(library)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not all(hasattr(runtime, name) for name in names):
        return OpenMPFunctions()
    return OpenMPFunctions(
        *(ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in names)
    )


@cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def request_huge_pages(address: int, size: int) -> None:
    """Page faults on a large new output cost more than computing it, unless the pages are huge."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    _load_libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
