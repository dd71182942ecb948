"""The idle team that keeps OpenMP from spinning comes with a busy machine, and goes again."""

import itertools
import os
import threading
from pathlib import Path

import pytest
import torch

import dass_kernels as dk
from dass_kernels.cpu import sharing

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux")


def test_each_thread_has_its_time_in_the_queue():
    assert f"/proc/self/task/{threading.get_native_id()}" in sharing._seconds_queued()


@pytest.mark.parametrize(("share", "teams"), [(0.1, 0), (0.9, 1)])
def test_only_a_busy_machine_gets_the_idle_team(monkeypatch, share, teams):
    torch.set_num_threads(2)
    looks, sizes, enough = itertools.count(), [], threading.Event()

    def queued():
        if (look := next(looks)) > 6:
            enough.set()
        return {"main": look * share * sharing._SECONDS_A_LOOK}

    monkeypatch.setattr(sharing, "_SECONDS_A_LOOK", 0.001)
    monkeypatch.setattr(sharing, "_seconds_queued", queued)
    monkeypatch.setattr(sharing.native, "fma_loop", lambda _, n: (sizes.append(n), enough.set()))
    before = set(threading.enumerate())
    with dk.sharing_cores():
        assert enough.wait(30)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
    # OpenMP counts one first thread, and the others of each team.
    assert [2 + size - 1 > len(os.sched_getaffinity(0)) for size in sizes] == [True] * teams
