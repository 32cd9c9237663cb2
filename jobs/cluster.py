"""Runs a function's slices on a Dask cluster whose workers share the store's file system."""

import io
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from types import LazyImportType
from typing import Any

lazy import cloudpickle

from epiduck.common import parallel
from epiduck.common.messages import EpiduckError
from epiduck.udfs.user import loading
from epiduck.version import VERSION

CONNECT_TIMEOUT_SECONDS = 30


@contextmanager
def on_cluster(address: str, wait_seconds: float = 600) -> Iterator[None]:
    """Within the block, submit the thread pool's tasks to the workers of the Dask scheduler at `address`.

    Only per-slice tasks are distributed. Steps that need every feature, such as FDR, still run in this process.
    """
    try:
        import distributed
    except ImportError:
        raise EpiduckError('`scheduler` requires Dask. Install the cluster extra: pip install ".[cluster]"') from None
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EpiduckError(f"Cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=wait_seconds)
        except TimeoutError:
            raise EpiduckError(f"The scheduler at {address} had no worker within {wait_seconds:g} s.") from None
        parallel.runners.append(lambda function, items: _map_on_workers(client, function, items))
        try:
            yield
        finally:
            parallel.runners.pop()


def _map_on_workers(client: Any, function: Callable[[Any], Any], items: Sequence[Any]) -> Generator[Any]:
    # The function is sent once, as a task rather than scattered data, so Dask can recompute it if a worker dies.
    payload = _serialize(function)
    user_files = {name: file for name, file in loading.loaded_files.items() if name.encode() in payload}
    function_future = client.submit(_deserialize_function, payload, VERSION, user_files, pure=False)
    max_pending_tasks = 4 * max(sum(client.nthreads().values()), 4)
    try:
        yield from parallel.map_with_prefetch(
            lambda item: client.submit(_run_task, function_future, _serialize(item), pure=False),
            items,
            max_pending_tasks,
        )
    finally:
        client.cancel(function_future)


def _serialize(value: Any) -> bytes:
    class KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # cloudpickle copies a function's globals, which may be lazy imports that have not been resolved.
            if isinstance(obj, LazyImportType):
                return getitem, ([obj.resolve()], 0)
            # Kernels are pickled by reference: a kernel pickled by value would be recompiled for every job.
            if type(obj).__module__.startswith("numba.core.registry") and obj.py_func.__module__ != "__main__":
                module, name = sys.modules[obj.py_func.__module__], obj.__name__
                if getattr(module, name, None) is obj:
                    return getattr, (module, name)
            return super().reducer_override(obj)

    KernelPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _SerializedFunction:
    """A callable that keeps its serialized form, which Dask reuses to copy it between workers."""

    def __init__(self, payload: bytes, user_files: dict[str, tuple[str, bytes]]) -> None:
        # The payload refers to users' functions by module name, and no worker could import those modules.
        for module_name in user_files.keys() - sys.modules.keys():
            loading.execute_file(*user_files[module_name])
        self.payload, self.user_files, self.function = payload, user_files, pickle.loads(payload)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SerializedFunction, (self.payload, self.user_files)


def _deserialize_function(
    payload: bytes, version: str, user_files: dict[str, tuple[str, bytes]]
) -> _SerializedFunction:
    if version != VERSION:
        raise EpiduckError(f"A worker has epiduck {VERSION}, but the job has {version}. Install the same version.")
    return _SerializedFunction(payload, user_files)


def _run_task(function: _SerializedFunction, item: bytes) -> Any:
    parallel.mark_worker_thread()
    return function.function(pickle.loads(item))
