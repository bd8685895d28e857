import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from conftest import make_discs
from distributed import LocalCluster

from lungbook import Hardware, InputError, Schedule, fit
from lungbook.data.cohort import prepare_scan
from lungbook.datasets.synthetic.emphysema import SyntheticChest
from lungbook.errors import ExecutionError
from lungbook.training import cross_validation, presets
from lungbook.utils import cache, cluster, parallel
from lungbook.utils.parallel import run_jobs, run_trainings


@pytest.mark.integration
def test_cluster_matches_serial_results_after_a_worker_is_killed(tmp_path, monkeypatch):
    discs, kill_marker = make_discs(), tmp_path / "killed"
    recipe = replace(presets.make_light_recipe(discs), schedule=Schedule(steps=5, batch_size=8))
    jobs = [{"seed": seed, "hardware": Hardware.detect()} for seed in range(4)]

    def train_and_prepare(seed, hardware):
        losses = fit(recipe, discs, seed=seed, hardware=hardware).history.losses
        if seed == 2 and not kill_marker.exists():
            kill_marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return losses, prepare_scan(SyntheticChest(seed, "none")).measures, os.getpid()

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(
        **options, dashboard_address="127.0.0.1:0", local_directory=tmp_path
    ) as local_cluster:
        monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "cluster"))
        monkeypatch.setenv("LUNGBOOK_WORKERS", local_cluster.scheduler_address)
        cluster_results = list(run_jobs(train_and_prepare, jobs))
        with pytest.raises(FileNotFoundError):  # A job's error is not taken for the cluster's.
            list(run_jobs(open, [{"file": tmp_path / "missing"}]))
    assert kill_marker.exists()
    assert os.getpid() not in [pid for *_, pid in cluster_results]
    assert len(list((tmp_path / "cluster" / "cache" / "volumes").iterdir())) == 4
    monkeypatch.setenv("LUNGBOOK_HOME", str(tmp_path / "serial"))
    monkeypatch.delenv("LUNGBOOK_WORKERS")
    assert [result[:2] for result in run_jobs(train_and_prepare, jobs)] == [
        result[:2] for result in cluster_results
    ]


@pytest.mark.integration
def test_local_processes_keep_the_order(monkeypatch):
    monkeypatch.setenv("LUNGBOOK_WORKERS", "2")
    results = list(run_jobs(lambda n: (n, os.getpid()), [{"n": n} for n in range(5)]))
    assert [n for n, pid in results if pid != os.getpid()] == list(range(5))


@pytest.mark.integration
def test_a_killed_local_worker_gives_one_line_and_a_rerun_resumes(fresh_home, monkeypatch):
    def get_attempt(index, attempt):
        if (index, attempt) == (1, 1):
            while cache.Entry.from_key("attempts", 0).load() is None:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
        with cache.lock_entry("attempts", index) as entry:
            entry.store(entry.load() or attempt)
            return entry.load()

    monkeypatch.setenv("LUNGBOOK_WORKERS", "2")
    with pytest.raises(ExecutionError, match=r"^A worker process was killed[^\n]*$"):
        list(run_jobs(get_attempt, [{"index": index, "attempt": 1} for index in range(2)]))
    assert list(run_jobs(get_attempt, [{"index": index, "attempt": 2} for index in range(2)])) == [
        1,
        2,
    ]


@pytest.mark.integration
def test_workers_report_an_unwritable_cache_once(fresh_home, monkeypatch, capfd):
    def store_value(value):
        with cache.lock_entry("values", value) as entry:
            entry.store(value)
            return entry

    fresh_home.write_text("not a directory")
    monkeypatch.setenv("LUNGBOOK_WORKERS", "2")
    entries = list(run_jobs(store_value, [{"value": value} for value in range(4)]))
    assert [entry.load() for entry in entries] == [0, 1, 2, 3]
    [line] = capfd.readouterr().err.splitlines()
    assert "without the cache" in line


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    """A Dask scheduler on loopback, with no workers, in a process that a test may kill."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "dask", "scheduler", "--host=127.0.0.1", f"--port={port}"]
    command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    monkeypatch.setenv("LUNGBOOK_WORKERS", f"tcp://127.0.0.1:{port}")
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("Scheduler at" in line for line in process.stderr)
        yield process
        process.kill()


@pytest.mark.integration
def test_a_lost_scheduler_gives_one_line(scheduler, monkeypatch, capfd):
    wait_for_task = cluster._wait_for_task

    def kill_scheduler_and_wait(client, future):
        scheduler.kill()
        return wait_for_task(client, future)

    monkeypatch.setattr(cluster, "_wait_for_task", kill_scheduler_and_wait)
    with pytest.raises(ExecutionError, match=r"scheduler at tcp://127.0.0.1:\d+ cannot be reached"):
        list(run_jobs(dict, [{}, {}]))
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(ExecutionError, match="cannot be reached"):
        list(run_jobs(dict, [{}]))


@pytest.mark.integration
def test_a_cluster_without_workers_gives_one_line(scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 1)
    with pytest.raises(ExecutionError, match="has no workers"):
        list(run_jobs(dict, [{}]))


def test_invalid_worker_setting_is_rejected(monkeypatch):
    monkeypatch.setenv("LUNGBOOK_WORKERS", "many")
    with pytest.raises(InputError, match="a number of processes"):
        list(run_jobs(dict, [{}]))


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("lungbook.utils.hardware.cpu_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with Hardware("cpu", False, 2).limit_threads():
        yield


def test_training_leaves_one_core_free_by_default(two_cores, monkeypatch):
    discs, used = make_discs(), set()

    def compute_loss(logit, label):
        used.add(torch.get_num_threads())
        return (logit - label).abs().mean()

    fit(
        replace(presets.make_light_recipe(discs), schedule=Schedule(steps=2), loss=compute_loss),
        discs,
    )
    assert used == {1}
    assert torch.get_num_threads() == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert Hardware.detect().threads == 2


@pytest.mark.parametrize(("jobs", "workers"), [(2, 2), (3, 3), (4, 2), (5, 3)])
def test_worker_count_balances_the_jobs(two_cores, monkeypatch, jobs, workers):
    monkeypatch.setattr(
        parallel, "run_jobs", lambda _, arguments, description, count: [count] * len(arguments)
    )
    assert set(run_trainings(fit, {job: {} for job in range(jobs)}).values()) == {workers}


@pytest.mark.integration
def test_parallel_trainings_match_serial_ones(two_cores, monkeypatch):
    monkeypatch.setattr(cross_validation, "MIN_STEPS", 5)
    monkeypatch.setenv("LUNGBOOK_CACHE", "off")
    discs = make_discs()
    results = run_trainings(lambda hardware: (os.getpid(), torch.get_num_threads()), {0: {}, 1: {}})
    assert [(pid == os.getpid(), thread_count) for pid, thread_count in results.values()] == [
        (False, 1)
    ] * 2

    recipe = replace(presets.make_light_recipe(discs), schedule=Schedule(steps=5, batch_size=8))
    jobs = {seed: {"recipe": recipe, "training": discs, "seed": seed} for seed in (0, 1)}
    models = cross_validation.fit_jobs(jobs)
    serial_model = fit(**jobs[1])
    assert models[1].history.losses == serial_model.history.losses != models[0].history.losses

    # A user's code runs in this process, so that its side effects are visible.
    calls = []
    custom_recipe = replace(
        recipe, loss=lambda logit, label: calls.append(1) or (logit - label).abs().mean()
    )
    cross_validation.fit_jobs({seed: job | {"recipe": custom_recipe} for seed, job in jobs.items()})
    assert len(calls) >= 10
