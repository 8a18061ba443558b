"""Handing out runs, on clusters in this process and with a stand-in for the training."""

import logging
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest
from distributed import Client, LocalCluster, get_worker

from sb3_trust.zoo.sweeps import worker
from sb3_trust.zoo.sweeps.cluster import connect
from sb3_trust.zoo.sweeps.dispatch import Dispatcher, SchedulerLost, Task

#: The workers are threads of this process, so the tests and the stand-in share these.
STARTS, RELEASE = [], threading.Event()


def pretend(_, sweep):
    place = get_worker()
    place.log_event(sweep, {"key": place.get_current_task(), "steps": 0})
    STARTS.append(place.address)
    RELEASE.wait(60)
    return {"error": None}


@pytest.fixture(autouse=True)
def _no_training(monkeypatch):
    monkeypatch.setattr(worker, "execute", pretend)
    monkeypatch.setattr("sb3_trust.zoo.sweeps.dispatch._SECONDS_BETWEEN_CHECKS", 0.05)
    STARTS.clear()
    RELEASE.clear()
    yield
    RELEASE.set()


@contextmanager
def cluster_of(n_workers):
    settings = {"distributed.scheduler.work-stealing": False, "distributed.scheduler.allowed-failures": 0}
    settings["distributed.comm.timeouts.connect"] = "2s"
    local = {"protocol": "tcp", "host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    quiet = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=n_workers, threads_per_worker=1, processes=False, **local, **quiet) as cluster,
        Client(cluster, set_as_default=False, timeout=2) as client,
    ):
        yield cluster, client


class Sweep:
    def __init__(self, client, n_runs):
        self.dispatcher = Dispatcher(client, [Task(str(index), index, 1) for index in range(n_runs)])
        self.errors, self.news = {}, []

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)
            for task, news in self.dispatcher.poll():
                self.news.append(news)
                if "outcome" in news:
                    self.errors[task.name] = news["outcome"]["error"]

    def finish(self):
        RELEASE.set()
        self.until(lambda: not self.dispatcher.busy)
        return self.errors


def test_without_work_stealing_every_worker_gets_a_run_even_one_that_comes_late():
    with cluster_of(2) as (cluster, client):
        sweep = Sweep(client, 4)
        sweep.until(lambda: len(STARTS) == 2)
        cluster.scale(3)
        sweep.until(lambda: len(STARTS) == 3)
        assert len(set(STARTS)) == 3
        assert sweep.finish() == dict.fromkeys("0123") and len(STARTS) == 4


def test_the_deaths_of_workers_are_charged_only_to_the_run_that_was_training():
    with cluster_of(1) as (cluster, client):
        sweep = Sweep(client, 3)
        for death in range(1, 5):
            sweep.until(lambda death=death: sum("steps" in news for news in sweep.news) == death)
            cluster.scale(death + 1)
            removal = {"stimulus_id": "test", "close": False}
            cluster.sync(cluster.scheduler.remove_worker, STARTS[-1], **removal)
        sweep.until(lambda: sweep.errors)
        assert sweep.finish() == {"0": "its worker died, 4 times", "1": None, "2": None}


def test_an_adaptive_cluster_starts_workers_for_the_runs_that_wait():
    with cluster_of(0) as (cluster, client):
        cluster.adapt(minimum=0, maximum=1, interval="50ms")
        assert Sweep(client, 2).finish() == dict.fromkeys("01")


def test_the_end_of_the_scheduler_ends_the_sweep():
    with cluster_of(0) as (cluster, client):
        sweep = Sweep(client, 1)
        cluster.sync(cluster.scheduler.close)
        with pytest.raises(SchedulerLost):
            sweep.finish()


def test_a_local_cluster_never_takes_a_suspension_for_a_death():
    with dask.config.set({"distributed.scheduler.worker-ttl": "1s"}), connect(None, 1, 1) as client:
        assert client.cluster.scheduler.worker_ttl is None


def test_a_nannys_allocator_setting_does_not_reach_the_training(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: env)
    environ = worker._take_runner(SimpleNamespace(), "sweep", Path("output"))
    assert "MALLOC_TRIM_THRESHOLD_" not in environ and environ["OMP_NUM_THREADS"] == "3"
