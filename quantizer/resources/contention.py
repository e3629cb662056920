"""Keep torch's threads from spinning while other processes need their cores.

GNU OpenMP spins for milliseconds at each barrier, even if the thread that it waits for has been preempted. Its settings
are fixed once torch has been imported. But it sleeps instead while it has more threads than there are processors,
so idle thread teams switch the spinning off. That changes no result, as a smaller thread count could.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Collection
from functools import partial

import psutil
import torch

from quantizer.util.threads import run_in_background

_INTERVAL_SECONDS = 0.2
_TOLERANCE = 0.3  # processors that may be oversubscribed
_MAX_TEAMS = 4
_PARALLEL_ELEMENTS = 2**17  # of an operation that torch runs on all its threads


def limit_spinning() -> contextlib.AbstractContextManager[None]:
    """Monitor the processors, and make torch's threads sleep at barriers while those are oversubscribed."""
    if sys.platform != "linux" or torch.get_num_threads() == 1:
        return contextlib.nullcontext()
    monitor = partial(_monitor_load, processors=os.sched_getaffinity(0), thread_count=torch.get_num_threads())
    return run_in_background(monitor, "quantizer load")


def _monitor_load(finished: threading.Event, processors: Collection[int], thread_count: int) -> None:
    team_count = min(math.ceil(len(processors) / (thread_count - 1)) - 1, _MAX_TEAMS)
    with contextlib.ExitStack() as teams:
        was_contended, start, start_busy = False, time.perf_counter(), measure_foreign_seconds(processors)
        while not finished.wait(_INTERVAL_SECONDS):
            end, end_busy = time.perf_counter(), measure_foreign_seconds(processors)
            is_contended = (end_busy - start_busy) / (end - start) + thread_count > len(processors) + _TOLERANCE
            if is_contended and not was_contended:
                for _ in range(team_count):
                    teams.enter_context(run_in_background(_hold_idle_team, "quantizer idle team"))
            elif not is_contended:
                teams.close()
            was_contended, start, start_busy = is_contended, end, end_busy


def measure_foreign_seconds(processors: Collection[int]) -> float:
    """Return a clock of the time that `processors` have spent on other processes."""
    times = (x for index, x in enumerate(psutil.cpu_times(percpu=True)) if index in processors)
    return sum(x.user + x.nice + x.system for x in times) - time.process_time()


def _hold_idle_team(finished: threading.Event) -> None:
    """Give this thread an OpenMP team of its own, which lasts as long as the thread."""
    torch.zeros(_PARALLEL_ELEMENTS, dtype=torch.uint8, device="cpu")
    finished.wait()
