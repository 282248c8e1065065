"""Broadcast of a large object to the workers of an executor, once per worker instead of once per task."""

import os
import pickle
import tempfile
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

_MAX_CACHED_FILE_OBJECTS = 4
_payloads: dict[str, bytes] = {}
_object_cache: OrderedDict[str, Any] = OrderedDict()
_cache_lock = threading.RLock()
_worker_state = {"index": os.getpid(), "threads": 1}


def is_dask(executor: object) -> bool:
    """Return whether ``executor`` is a Dask client."""
    return hasattr(executor, "register_plugin")


def is_local(executor: object) -> bool:
    """Return whether ``executor`` runs its tasks in this process."""
    return executor is None or isinstance(executor, ThreadPoolExecutor)


def get_worker_index() -> int:
    """Return the index of this process among the workers on its machine, which selects its GPU."""
    return _worker_state["index"]


def get_worker_thread_count() -> int:
    """Return the number of tasks that this process runs concurrently."""
    return _worker_state["threads"]


@dataclass(frozen=True)
class BroadcastHandle[Value]:
    """A handle to a broadcast object, which tasks receive instead of the object."""

    value: Value | None = None
    key: str | None = None

    def get(self) -> Value:
        """Return the object. It is unpickled once per process."""
        if self.key is None:
            return self.value  # type: ignore[return-value]
        with _cache_lock:
            if self.key not in _object_cache:
                _object_cache[self.key] = pickle.loads(_payloads.get(self.key) or Path(self.key).read_bytes())
                for key in [key for key in _object_cache if key not in _payloads][:-_MAX_CACHED_FILE_OBJECTS]:
                    del _object_cache[key]
            _object_cache.move_to_end(self.key)
            return _object_cache[self.key]


@contextmanager
def broadcast_to_workers[Value](value: Value, executor: Any) -> Iterator[BroadcastHandle[Value]]:
    """Broadcast ``value`` to the workers and yield its handle. Dask also sends it to new and restarted workers."""
    if is_dask(executor):
        from distributed import WorkerPlugin

        class BroadcastPlugin(WorkerPlugin):
            def __init__(self, key: str, payload: bytes) -> None:
                self.key, self.payload = key, payload

            def setup(self, worker: Any) -> None:
                _store_payload(self.key, self.payload, worker.name, worker.state.nthreads)

            def teardown(self, worker: Any) -> None:
                _discard_payload(self.key)

        key = f"vegseg-{uuid.uuid4().hex}"
        executor.register_plugin(BroadcastPlugin(key, cloudpickle.dumps(value)), name=key)
        try:
            yield BroadcastHandle(key=key)
        finally:
            if executor.status == "running":
                executor.unregister_worker_plugin(key)
    elif isinstance(executor, ProcessPoolExecutor):
        with tempfile.TemporaryDirectory(prefix="vegseg-") as directory:
            (path := Path(directory, uuid.uuid4().hex)).write_bytes(cloudpickle.dumps(value))
            yield BroadcastHandle(key=str(path))
    else:
        yield BroadcastHandle(value)


def _store_payload(key: str, payload: bytes, worker_name: object, thread_count: int) -> None:
    _payloads[key], _worker_state["threads"] = payload, thread_count
    if (suffix := str(worker_name).rpartition("-")[2]).isdigit():  # 0, 1, ... or name-0, name-1, ...
        _worker_state["index"] = int(suffix)


def _discard_payload(key: str) -> None:
    _payloads.pop(key, None)
    _object_cache.pop(key, None)
