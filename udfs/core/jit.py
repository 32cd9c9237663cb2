"""The `kernel` decorator and its disk cache. Importing this module loads numba, so only kernel modules do."""

import os
import pickle
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, LazyImportType
from typing import Any, overload

import llvmlite
import numba
import numpy as np
from numba.core import caching, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from epiduck.common import settings
from epiduck.common.messages import EpiduckError, log
from epiduck.udfs.core.source_digest import compute_source_digest, hash_bytes

_ENVIRONMENT_NAME = (
    f"{sys.implementation.cache_tag}{sys.abiflags}"
    f"-numba-{numba.__version__}-llvmlite-{llvmlite.__version__}-numpy-{np.__version__}"
)
# The locators that numba tries when NUMBA_CACHE_LOCATOR_CLASSES is unset.
_DEFAULT_LOCATORS = (
    "UserProvidedCacheLocator,InTreeCacheLocator,UserWideCacheLocator,IPythonCacheLocator,ZipCacheLocator"
)

# The cache directory of the signature that each kernel is compiling. None disables the cache.
_directory_by_function: dict[Callable[..., Any], Path | None] = {}
# Kernels whose globals may still hold lazy imports.
_unresolved_functions: list[Callable[..., Any]] = []


@overload
def kernel[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile on first use, release the GIL, cache the machine code, and return NaN or inf on division by 0."""
    if function is None:
        return partial(kernel, **options)
    # Wrappers for calls through C pointers would only lengthen compilation.
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    if numba.config.DISABLE_JIT:
        return dispatcher
    _unresolved_functions.append(function)
    # Hash at import: by the first call, an upgrade may have replaced the source files.
    source_digest = compute_source_digest(function.__module__, leaf_module=__name__)
    dispatcher.compile = partial(_compile_with_cache, dispatcher, dispatcher.compile, source_digest)
    # Cached machine code needs only numba's runtime, but numba refreshes this context first, which imports its whole
    # compiler and scipy.linalg. The compiler refreshes the original context when it does run.
    context = dispatcher.targetctx
    dispatcher.targetctx = context.subtarget(refresh=partial(rtsys.initialize, context))
    return dispatcher


def _compile_with_cache(
    dispatcher: Any, compile_signature: Callable[[Any], Any], source_digest: str | None, signature: Any
) -> Any:
    """Load or compile one signature. A cache entry that cannot be read or written is a miss."""
    with global_compiler_lock:
        if signature not in dispatcher.overloads:
            entry_directory = _get_entry_directory(dispatcher, source_digest, signature)
            # The second attempt replaces a corrupt entry. The third is for one that cannot be removed.
            for directory in (entry_directory, entry_directory, None):
                _set_cache_directory(dispatcher, directory)
                try:
                    return compile_signature(signature)
                except OSError, EOFError, pickle.UnpicklingError:
                    if directory:
                        shutil.rmtree(directory, ignore_errors=True)
        # After a failed write, the dispatcher already holds the machine code.
        return compile_signature(signature)


def _get_entry_directory(dispatcher: Any, source_digest: str | None, signature: Any) -> Path | None:
    """The directory for one signature on this CPU, or None without a source file or a home directory.

    numba numbers the entries of a directory without a lock, so two processes that shared one could store one's machine
    code under the other's signature.
    """
    if source_digest is None:
        return None
    try:
        root = settings.get_cache_directory() / "kernels" / _ENVIRONMENT_NAME
    except EpiduckError:
        return None
    function = dispatcher.py_func
    key = repr((function.__code__.co_firstlineno, signature, dispatcher.targetctx.codegen().magic_tuple()))
    return root / f"{function.__module__}-{source_digest}" / f"{function.__name__}-{hash_bytes(key.encode())}"


def _set_cache_directory(dispatcher: Any, directory: Path | None) -> None:
    """Point one dispatcher's cache at `directory`, and leave the host program's locators as they were."""
    _directory_by_function[dispatcher.py_func] = directory
    host_locators = numba.config.CACHE_LOCATOR_CLASSES
    # Another thread may decorate a function meanwhile, so the host's locators stay in the list.
    locator = f"{__name__}.{KernelCacheLocator.__name__}"
    numba.config.CACHE_LOCATOR_CLASSES = f"{locator},{host_locators or _DEFAULT_LOCATORS}"
    try:
        dispatcher.enable_caching()
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = host_locators


class KernelCacheLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Locates a kernel's machine code in the user's cache, so that a read-only installation also compiles once."""

    def __init__(self, function: Any, source_path: str) -> None:
        super().__init__(function, source_path)
        self.directory = _directory_by_function[function]

    @classmethod
    def from_function(cls, function: Any, source_path: str) -> Any:
        return cls(function, source_path) if function in _directory_by_function else None

    def get_cache_path(self) -> str:
        # numba cannot disable a cache once enabled, but a path that does not exist is always a miss.
        return str(self.directory or Path(__file__).with_name("disabled-cache"))

    def ensure_cache_path(self) -> None:
        if self.directory is None:
            raise OSError("The kernel cache is disabled.")
        super().ensure_cache_path()

    def get_source_stamp(self) -> str:
        return ""  # The directory's name already holds the source digest.


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def _resolve_lazy_imports(code: CodeType, namespace: dict[str, Any]) -> None:
    """Resolve the lazy imports that `code` names. numba reads `namespace` directly and cannot type their proxies."""
    for name in code.co_names:
        if isinstance(value := namespace.get(name), LazyImportType):
            namespace[name] = value.resolve()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _resolve_lazy_imports(constant, namespace)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Before a kernel is compiled, resolves lazy imports and logs one notice per process."""

    has_notified = False

    def on_start(self, compile_event: Any) -> None:
        function = getattr(compile_event.data["dispatcher"], "py_func", None)
        if function not in _directory_by_function:
            return
        # Every kernel, since an inlined callee raises no event of its own.
        while _unresolved_functions:
            pending = _unresolved_functions.pop()
            _resolve_lazy_imports(pending.__code__, pending.__globals__)
        if self.has_notified:
            return
        self.has_notified = True
        directory = _directory_by_function[function]
        if directory and _is_writable(directory):
            message = "Compiling kernels for this machine. They are cached for later runs."
        else:
            message = "Compiling kernels without a cache. Set EPIDUCK_CACHE to a writable directory to compile once."
        log.getChild("kernels").warning(message)

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
