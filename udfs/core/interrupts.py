"""Noticing Ctrl-C without replacing the program's SIGINT handler.

DuckDB waits for a running UDF before it raises on Ctrl-C, so the UDF has to learn of the signal separately.
Python writes the number of each signal to its wakeup descriptor, whichever handler is installed.
"""

import os
import signal
import threading
from collections.abc import Callable
from functools import cache


def watch_interrupts(callback: Callable[[], None]) -> None:
    """Call `callback` on each Ctrl-C that raises KeyboardInterrupt, unless the program uses the wakeup descriptor."""
    if threading.current_thread() is threading.main_thread():
        descriptor = _start_watcher(callback)
        previous = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if previous not in (-1, descriptor):
            signal.set_wakeup_fd(previous)


@cache
def _start_watcher(callback: Callable[[], None]) -> int:
    """Return the descriptor to write to."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)

    def read_signals() -> None:
        while numbers := os.read(read_descriptor, 64):
            if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                callback()

    threading.Thread(target=read_signals, name="epiduck-interrupts", daemon=True).start()
    return write_descriptor
