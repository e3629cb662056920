"""Idle thread teams exist only while other processes compete for the processors."""

import os
import sys
import threading
import time

import pytest
import torch

from quantizer.resources import contention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")


def count_idle_teams():
    return sum(thread.name == "quantizer idle team" for thread in threading.enumerate())


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def test_idle_teams_follow_the_load_and_end_with_the_call(monkeypatch):
    foreign_load, thread_count = [0], threading.active_count()
    monkeypatch.setattr(contention, "_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(contention, "measure_foreign_seconds", lambda _: foreign_load[0] * time.perf_counter())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with contention.limit_spinning():
        for load, team_count in [(3, 3), (1, 0), (4, 3)]:
            foreign_load[0] = load
            assert wait_until(lambda expected=team_count: count_idle_teams() == expected)
    assert threading.active_count() == thread_count
