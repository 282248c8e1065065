"""How inference divides a CPU among threads."""

import ctypes
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_CONCURRENT_TILES = 8  # each needs memory for one tile's activations


class ThreadConfig(NamedTuple):
    """How many tiles are processed concurrently, and with how many threads each."""

    count: int  # type: ignore[assignment]
    threads: int

    @classmethod
    def from_cpu(cls) -> "ThreadConfig":
        """Divide torch's threads among tiles. Threads that each have a tile never wait for each other."""
        threads = torch.get_num_threads()
        count = next(
            count for count in range(min(threads, _MAX_CONCURRENT_TILES), 0, -1) if threads % count <= threads // 8
        )
        return cls(count, threads // count)

    @contextmanager
    def open_pool(self) -> Iterator[ThreadPoolExecutor]:
        """Yield a pool with a thread for each concurrent tile."""
        threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(self.count, initializer=_set_thread_count, initargs=(self.threads,)) as pool:
                yield pool
        finally:
            torch.set_num_threads(threads)  # or threads that start later would get the smaller number


def _set_thread_count(count: int) -> None:
    torch.get_num_threads()  # a thread's first call sets its number to the process's
    torch.set_num_threads(count)


def keep_freed_memory() -> None:
    """Undo Dask's setting that returns all freed memory at once, under which every layer's output faults in anew."""
    if sys.platform == "linux" and "MALLOC_TRIM_THRESHOLD_" in os.environ:
        with suppress(AttributeError):  # not glibc
            set_option = ctypes.CDLL(None).mallopt
            set_option(_M_MMAP_THRESHOLD, 2**25)
            set_option(_M_TRIM_THRESHOLD, 2**28)
