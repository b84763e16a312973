"""`autotune compile --cluster`, against a real scheduler and workers."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
from clusters import Nodes, until
from commands import run, run_json
from stores import make_key, publish

import autotune
from autotune.cluster import dispatch, receipt, scheduler, worker
from autotune.core.runtime.launch import launches
from autotune.loading import Loader
from autotune.manifests import hardware, status
from autotune.manifests.errors import StoreError
from autotune.manifests.generation import Generation
from autotune.manifests.schema import Hardware
from autotune.manifests.store import Store

MODEL = """
import autotune, jax.numpy as jnp

def density(x):
    return jnp.exp(-jnp.square(x[:, None] - x).sum(-1)).sum(1)

@autotune.tunable(times=[1, 2], default={"times": 1})
def scaled(x, *, times):
    return x * times / times

def caller(x):
    return density(scaled(x))
"""
DENSITY = ["compile", "model.py:density", "--arg", "f32[N,3]"]
OTHER_KIND = "from autotune.manifests import hardware; hardware.usable_cores = lambda: 977"
VERSIONS = """
from importlib import metadata
real = metadata.distribution
metadata.distribution = lambda name: {} if name == "jax-autotune" else real(name)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("model", None)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("cluster")) as nodes:
        nodes.client = nodes.enter_context(distributed.Client(nodes.address, set_as_default=False))
        yield nodes


@pytest.fixture
def nodes(cluster):
    yield cluster
    for name in cluster.processes.keys() - {"scheduler"}:
        cluster.kill(name)
    until(lambda: not cluster.client.nthreads())


def start(nodes, **setups):
    for name, setup in setups.items():
        nodes.add(name, setup)
    until(lambda: len(nodes.client.nthreads()) == len(setups))


def test_a_killed_workers_request_is_measured_afresh_on_the_other_and_served(nodes):
    start(nodes, a="", b="")
    x = np.random.default_rng(0).normal(size=(512, 3)).astype(np.float32)
    np.save("x.npy", x)

    def kill_whoever_measures():
        (name,) = until(nodes.measuring)
        nodes.kill(name)
        return name

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_whoever_measures)
        done = run(*DENSITY[:3], "x.npy", "--budget", 0.5, "--cluster", nodes.address, "--json")
    assert f"the worker {killed.result()} was lost; trying again" in done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert (result["source"], {result["worker"]}) == ("measured", {"a", "b"} - {killed.result()})
    assert sum(solution["is_default"] for solution in result["solutions"]) == 1
    assert Generation.open(Path(result["generation"])).kernel.objects
    run("verify")
    run("report")  # The worker's own limits came with the result.
    assert re.search(r"the machine ran \d+ GFLOP/s.*arithmetic", Path("report.html").read_text("utf-8"), re.S)

    density = Loader().function("model.py:density", Path.cwd())
    served, before = autotune.jit(density), launches()
    np.testing.assert_allclose(served(x), density(x), rtol=1e-4)
    assert served.explain(x).source == "measured"
    assert launches() > before


def test_each_kind_of_hardware_gets_every_shape_and_a_host_takes_turns(nodes, monkeypatch):
    start(nodes, usual="", other=OTHER_KIND)
    words = [*DENSITY, "--dim", "N=64,256", "--no-pgo", "--cluster", nodes.address]
    assert len(run_json(*words, "--check", status=1)["failures"]) == 4

    at_once = []
    submit = dispatch.Cluster._submit
    monkeypatch.setattr(
        dispatch.Cluster,
        "_submit",
        lambda self, *args: (submit(self, *args), at_once.append(len(self._running))),
    )
    # Someone else's measurement on this host holds ours back.
    with dask.config.set({"distributed.scheduler.locks.lease-timeout": "1s"}):  # Renewed in good time.
        lock = distributed.Lock(
            f"autotune/{worker.device_of(hardware.host())}",
            scheduler_rpc=nodes.client.scheduler,
            loop=nodes.client.loop,
        )
    with ThreadPoolExecutor() as pool:
        with lock:
            command = pool.submit(run_json, *words)
            until(lambda: any(nodes.client.processing().values()))
            until(lambda: "acquire" in str(nodes.client.call_stack()))
            assert not Store("store").entries()
        results = command.result()["results"]
    assert at_once == [1] * 4
    assert sorted((r["signature"], r["worker"], r["hardware"]["cores"]) for r in results) == [
        (signature, name, cores)
        for signature in ("f32[256,3]", "f32[64,3]")
        for name, cores in (("other", 977), ("usual", hardware.usable_cores()))
    ]
    assert len({entry.key for entry in Store("store").entries()}) == 4
    assert [r["reused"] for r in run_json(*words)["results"]] == [True] * 4
    assert "density(f32[64,3]) on " + str(hardware.host()) in run(*words, "--check").stdout
    run(*words[:-2], "--check")

    done = run("compile", "model.py:caller", "--arg", "f32[8,3]", *words[-3:], "--json")
    assert "scaled: a tunable needs its code, so it is tuned on this machine" in done.stderr
    places = [(r["name"], r["worker"]) for r in json.loads(done.stdout)["results"]]
    assert places == [("scaled", None), ("caller", "usual"), ("caller", "other")]

    # With the last worker of a kind gone, its requests fail and the others go on.
    monkeypatch.setattr(dispatch, "PATIENCE_SECONDS", 0.3)
    add = dispatch.Cluster.add
    monkeypatch.setattr(dispatch.Cluster, "add", lambda *args: (nodes.kill("other"), add(*args)))
    document = run_json(*DENSITY, "--dim", "N=32", *words[-3:], status=1)
    assert [r["worker"] for r in document["results"]] == ["usual"]
    assert "977 cores: no worker of this kind is left" in document["failures"][0]["error"]


def test_unfit_and_missing_workers_are_named(nodes, monkeypatch):
    words = [*DENSITY, "--dim", "N=8", "--cluster", nodes.address]
    monkeypatch.setattr(dispatch, "PATIENCE_SECONDS", 0.1)
    assert "the cluster has no workers" in run(*words, status=1).stderr
    start(
        nodes,
        bare=VERSIONS.format("real('not-installed')") + "sys.modules['autotune'] = None",
        old=VERSIONS.format("type('Old', (), {'version': '0.0.1'})"),
    )
    message = run(*words, status=1).stderr
    assert f"has no jax-autotune; install jax-autotune=={status.versions()['jax-autotune']}" in message
    assert "has jax-autotune 0.0.1; install" in message
    a_worker = next(iter(nodes.client.nthreads()))
    assert "no Dask scheduler answers" in run(*words[:-1], a_worker, status=1).stderr
    assert not Path("store").exists()


@pytest.mark.parametrize(
    "address", ["", "127.0.0.1", "tcp://127.0.0.1:port", "127.0.0.1:99999", "ftp://127.0.0.1:0"]
)
def test_a_malformed_address_is_wrong_usage(address, monkeypatch):
    monkeypatch.delattr(distributed, "Client")
    assert "such as tcp://host:8786" in run(*DENSITY, "--dim", "N=8", "--cluster", address, status=2).stderr


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_without_a_scheduler(listening, monkeypatch):
    monkeypatch.setattr(scheduler, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        error = run_json(*DENSITY, "--dim", "N=8", "--cluster", address, status=1)["error"]
        assert f"no Dask scheduler answers at {address}" in error
        assert "TLS needs" in run(*DENSITY, "--dim", "N=8", "--cluster", f"tls://{address}", status=2).stderr


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    message = run(*DENSITY, "--dim", "N=8", "--cluster", "", status=1).stderr
    assert "--cluster needs distributed: pip install 'jax-autotune[dask]'" in message


def test_each_gpu_of_a_host_is_a_device_of_its_own(monkeypatch):
    def device(platform, visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return worker.device_of(Hardware(platform=platform, isa="any", cores=1))

    assert device("cuda", "0,1") == device("cuda", "0") != device("cuda", "1,0")
    assert device("cpu", "0") == device("cpu", "1")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda sent: {"files": None}, "not the three files"),
        (lambda sent: {"files": sent | {"../extra": b""}}, "not the three files"),
        (lambda sent: {"files": sent | {"kernel.bin": sent["kernel.bin"][:-1] + b"?"}}, "SHA-256"),
        (lambda sent: {"files": sent | {"manifest.json": b"{"}}, "manifest"),
        (lambda sent: {"key": make_key(16)}, "another request; signature"),
        (lambda sent: {"program": b"another"}, "another request"),
        (lambda sent: {"topn": 1}, "up to 1 solutions"),
        (lambda sent: {}, "a tiling is malformed"),
    ],
)
def test_what_comes_back_is_validated(change, problem):
    sent = {path.name: path.read_bytes() for path in publish(Store("theirs")).path.iterdir()}
    with pytest.raises(StoreError, match=problem):
        receipt.accept(**{"files": sent, "key": make_key(), "program": b"module", "topn": 3} | change(sent))
