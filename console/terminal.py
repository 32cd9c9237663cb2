"""Standard error: notices, errors and the progress bar. Standard output is reserved for data."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from epiduck.common import parallel
from epiduck.common.messages import log
from epiduck.plots.table_format import escape_control_characters

# Operations shorter than this show no progress bar.
PROGRESS_DELAY_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"
_stderr_lock = threading.Lock()


def print_message(message: str) -> None:
    with _stderr_lock:
        text = "\n".join(map(escape_control_characters, message.expandtabs().splitlines()))
        print(_CLEAR_LINE * sys.stderr.isatty() + text, file=sys.stderr, flush=True)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def show_notices() -> None:
    log.handlers, log.propagate = [_NoticeHandler()], False


class _ProgressBar:
    """Shows the progress that kernels report, or otherwise DuckDB's less accurate estimate."""

    def __init__(self, engine_percent: Callable[[], float] | None) -> None:
        self.engine_percent = engine_percent
        self.started = time.monotonic()
        self.step: tuple[str, float, float] | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        step_start = self.step[2] if self.step and self.step[0] == label and done else time.monotonic()
        self.step = (label, (done + 1) / total, step_start) if done < total else None

    def format_line(self) -> str:
        now = time.monotonic()
        label, fraction, step_start = self.step or ("", (self.engine_percent or float)() / 100, self.started)
        text = f"{label or 'Working'}  {_format_duration(now - self.started)}"
        if 0 < fraction < 1 and now - step_start > 0.5:
            filled = round(fraction * 24)
            remaining_seconds = (now - step_start) * (1 - fraction) / fraction
            text += f"  {'━' * filled}{'┄' * (24 - filled)} {fraction:4.0%}"
            text += f"  about {_format_duration(remaining_seconds)} left"
        return escape_control_characters(text)[: shutil.get_terminal_size().columns - 1]


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


@contextmanager
def show_progress(engine_percent: Callable[[], float] | None = None) -> Iterator[None]:
    """Draw a bar on a terminal while the block runs."""
    if not sys.stderr.isatty():
        yield
        return
    bar, finished = _ProgressBar(engine_percent), threading.Event()

    def draw_bar() -> None:
        if finished.wait(PROGRESS_DELAY_SECONDS):
            return
        while True:
            with _stderr_lock:
                print(_CLEAR_LINE + bar.format_line() * (not finished.is_set()), end="", file=sys.stderr, flush=True)
            if finished.wait(0.2):
                return print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    draw_thread = threading.Thread(target=draw_bar, daemon=True)
    parallel.listeners.append(bar)
    draw_thread.start()
    try:
        yield
    finally:
        finished.set()
        parallel.listeners.remove(bar)
        draw_thread.join()
