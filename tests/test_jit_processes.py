"""What needs a process of its own: several devices, exit and fork."""

import os
import subprocess
import sys
from pathlib import Path

from autotune.manifests import profile

PRELUDE = """
import faulthandler, os, threading, time, warnings
faulthandler.dump_traceback_later(60, exit=True)
import jax, autotune
from serving import assert_same, density, points, run
from autotune.core.compiler import Compiler
X = points()
"""


def python(script, **variables):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PRELUDE + script],
        env=os.environ | variables,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def test_sharded_inputs_run_the_default():
    script = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
f, expected = autotune.jit(density, mode="strict"), density(X)
run(f, X)
second = run(f, jax.device_put(X, jax.devices()[1]))
assert second.devices() == {jax.devices()[1]}
rows = NamedSharding(Mesh(jax.devices(), ("d",)), P("d"))
sharded = jax.device_put(X, rows)
for g, x in [
    (f, sharded),
    (jax.jit(f), sharded),
    (jax.jit(f, in_shardings=rows), X),
    (autotune.jit(density, out_shardings=rows), X),
    (autotune.jit(lambda x: density(jax.lax.with_sharding_constraint(x, rows))), X),
]:
    result = run(g, x, generated=False)
    assert len(result.devices()) == 2
    assert_same(jax.numpy.asarray(result.tolist()), expected)
run(jax.shard_map(f, mesh=rows.mesh, in_specs=P("d"), out_specs=P("d")), sharded, generated=False)
print(f.explain(sharded).reason)
"""
    assert "sharded" in python(script, JAX_NUM_CPU_DEVICES="2")


def test_exit_waits_for_the_running_compile_and_drops_the_rest():
    script = """
build, started = Compiler.build, threading.Event()
def late(*args):
    started.set()
    threading.main_thread().join()
    print("building")
    return build(*args)
Compiler.build = late
f = autotune.jit(density, mode="async")
f(X), f(points(200)), started.wait()
"""
    assert python(script) == "building\n"


def test_fork_during_a_compile(tmp_path):
    script = """
import llvmlite.binding as llvm
from autotune.core.engine.background import worker
from autotune.core.codegen.target import Target
compile, started = Target.object_code, threading.Event()
def holding_llvm(*args, **kwargs):
    with llvm.ffi.lib._lock:
        started.set()
        time.sleep(0.3)
    return compile(*args, **kwargs)
Target.object_code = holding_llvm
f = autotune.jit(density, mode="async")
f(X).block_until_ready(), started.wait()
count = next(iter(f._entries.values())).on_call
with warnings.catch_warnings(action="ignore"):
    child = os.fork()
if not child:
    llvm.get_host_cpu_name(), worker.wait(), count(), count()
    os._exit(0)
print(os.waitpid(child, 0)[1])
worker.wait()
run(f, X)
"""
    assert python(script, AUTOTUNE_RECORD=str(tmp_path)) == "0\n"
    assert [line.count for line in profile.read(tmp_path)] == [4]
