"""The default number of threads, on machines that are described by files of the test's own."""

import os

import pytest
from helpers import run_script

from stepwell.runtime import cores

VERSION_2 = "30 24 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = "37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A machine of eight cores with two hardware threads each. The test writes the rest of its files."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for cpu in range(16):
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    return write


def test_siblings_count_once(write, monkeypatch):
    assert (cores.default_threads(), cores.available_cpus()) == (8, 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 8, 1, 10})
    assert cores.default_threads() == 3


@pytest.mark.parametrize(("text", "count"), [("3", 3), (" 5,2", 5), ("20", 20), ("", 8)])
def test_omp_num_threads(write, monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert cores.default_threads() == count


@pytest.mark.parametrize("text", ["0", "-2", "many"])
def test_a_bad_omp_num_threads_is_reported(write, monkeypatch, text):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    with pytest.warns(UserWarning, match="ignores OMP_NUM_THREADS"):
        assert cores.default_threads() == 8


@pytest.mark.parametrize("top", ["/", "/pod"])
@pytest.mark.parametrize(("parent", "own", "count"), [(250, None, 3), (600, 200, 2), (None, None, 8), (10, 400, 1)])
@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_quota_holds(write, version, parent, own, count, top):
    group = f"{top.rstrip('/')}/service/job"
    write("proc/self/cgroup", f"0::{group}" if version == 2 else f"3:cpuset:/\n2:cpu,cpuacct:{group}\n0::/")
    write("proc/self/mountinfo", (VERSION_2 if version == 2 else VERSION_1).format(top=top))
    for folder, quota in (("service", parent), ("service/job", own)):
        if version == 2:
            write(f"sys/fs/cgroup/{folder}/cpu.max", f"{quota or 'max'} 100")
        else:
            write(f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us", quota or -1)
            write(f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us", 100)
    assert cores.default_threads() == count


def test_openmp_pins_the_main_thread_alone(tmp_path):
    script = """
        import os
        from stepwell.runtime.cores import default_threads
        everywhere, usual = os.sched_getaffinity(0), default_threads()
        import torch, stepwell
        from stepwell.driver.workers import pool
        pinned, x = os.sched_getaffinity(0), torch.ones(512, 512)
        program = stepwell.compile(torch.nn.Linear(512, 512), (x,))
        assert len(pinned) == 1 and program.threads == usual
        torch.set_num_threads(1)
        program.threads, before = 2, set(os.listdir("/proc/self/task"))
        program(x)
        started = [*map(int, set(os.listdir("/proc/self/task")) - before), *(w._process.pid for w in pool._idle)]
        print(len(started) > 1, all(os.sched_getaffinity(n) == everywhere for n in started))
        assert os.sched_getaffinity(0) == pinned
    """
    assert run_script(script, tmp_path, OMP_PROC_BIND="true", OMP_PLACES="threads") == "True True\n"
