"""Run a function on another thread for the duration of a context."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def run_in_background(function: Callable[[threading.Event], object], thread_name: str) -> Iterator[None]:
    """Call `function` on a new thread. On exit, set the event that it receives, and wait for it to return."""
    finished = threading.Event()
    thread = threading.Thread(target=function, args=[finished], name=thread_name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
