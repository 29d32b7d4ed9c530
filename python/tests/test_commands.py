import html
import inspect
import json
import re
import subprocess
import sys
import xml.dom.minidom

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright
from shardwright._placements import placements

MESH = AbstractMesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)


def array(shape, *axes):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(MESH, P(*axes)))


ARGS = ({"up": array((1024, 4096), None, "model"), "down": array((4096, 1024), "model")}, array((8192, 1024), "data"))


def good(params, x):
    hidden = jax.nn.relu(x @ params["up"])
    return hidden @ params["down"]


def bad(params, x):
    hidden = x @ params["up"]
    hidden = jax.lax.with_sharding_constraint(hidden, NamedSharding(MESH, P(None, "model")))
    return jax.nn.relu(hidden) @ params["down"]


PLANTED = f"{__file__}:{inspect.getsourcelines(bad)[1] + 2}"


def command(*words):
    return subprocess.run([sys.executable, "-m", "shardwright", *words], capture_output=True, text=True, check=False)


def test_explain_a_budget_and_diff_all_find_a_planted_constraint():
    options = {"cluster": "tpu-v5e:8", "strategy": "propagate"}
    gather = next(row for row in shardwright.explain(bad, *ARGS, **options)["collectives"] if row["over"] == "data")
    assert gather["needed"]["source"] == PLANTED and gather["held"]["source"] == "arg2 (x)"
    assert PLANTED in gather["remedy"]["change"]

    before, after = (shardwright.plan(f, *ARGS, **options) for f in (good, bad))
    before.check(max_collectives={"all_gather": 0}, max_time=before.step_seconds)
    with pytest.raises(shardwright.BudgetExceeded, match="all_gather has .*\n.*test_commands.py"):
        after.check(max_collectives={"all_gather": 0})
    assert not shardwright.diff(before, after, max_slowdown=5)["budget"]["holds"]


def test_every_form_of_a_program_gives_the_same_plan(tmp_path):
    traced = jax.jit(good).trace(*ARGS)
    lowered = traced.lower(lowering_platforms=("tpu",))
    (tmp_path / "step.mlir").write_text(lowered.as_text())
    first = shardwright.plan(good, *ARGS, cluster="tpu-v5e:8", output=tmp_path / "step.plan")
    exported = jax.export.export(jax.jit(good), platforms=["tpu"])(*ARGS)
    for form in (traced, lowered, exported, lowered.as_text(), tmp_path / "step.mlir", tmp_path / "step.plan"):
        assert shardwright.plan(form, cluster="tpu-v5e:8").step_seconds == first.step_seconds
    assert (
        json.loads(command("plan", str(tmp_path / "step.plan"), "--json").stdout)["step_seconds"] == first.step_seconds
    )
    assert first.in_specs == ({"up": P(None, "model"), "down": P("model")}, P("data"))
    assert first.placements["params['up']"] == (shardwright.Replicate(), shardwright.Shard(1))


def test_a_function_is_lowered_for_its_clusters_platform():
    def f(x):
        return jax.lax.platform_dependent(x, tpu=jnp.sin, cuda=jnp.tanh, default=jnp.exp)

    for cluster, op in (("tpu-v4:4", "sine"), ("h100:2", "tanh"), ("cpu:2", "exponential")):
        assert op in shardwright.compile(f, np.ones(4, np.float32), cluster=cluster, emit="optimized")


def test_specs_are_ready_for_jax():
    table = jnp.ones((64, 64))

    def f(unused, params, x):
        return {"y": good(params, x) @ table}

    args = (
        1.0,
        {"up": np.ones((64, 256), np.float32), "down": np.ones((256, 64), np.float32)},
        np.ones((4096, 64), "f"),
    )
    plan = shardwright.plan(jax.jit(f), *args, cluster="ideal:8")
    y = jax.jit(f, **plan.shardings())(*args)["y"]
    assert y.sharding.spec == plan.out_specs["y"] != P()
    assert plan.in_specs[2] == plan.out_specs["y"]
    np.testing.assert_allclose(y, shardwright.run(f, *args, cluster="cpu:8")["y"], rtol=1e-5)
    assert plan.propagated_step_seconds == pytest.approx(plan.step_seconds)


def test_specs_that_lose_the_plan_point_to_jit():
    def f(x):
        return jnp.tanh(x @ x.T).sum()

    plan = shardwright.plan(f, jnp.ones((8192, 512)), cluster="ideal:8", mesh={"all": 8}, shard={"x": P()})
    with pytest.warns(shardwright.SlowSpecsWarning, match="shardwright.jit"):
        assert plan.in_specs == (P(),)


def test_axes_out_of_the_meshs_order_are_strided():
    mesh = {"a": 2, "b": 4}
    assert placements(mesh, [["a", "b"]]) == (shardwright.Shard(0), shardwright.Shard(0))
    assert placements(mesh, [[], ["b", "a"]]) == (shardwright.Shard(1, split_factor=4), shardwright.Shard(1))


def test_a_sweep_has_a_row_for_a_failed_point_and_reports_progress(tmp_path):
    told = []
    vary = {"parallel": [{"fsdp": 8}, "fsdp=3"], "chip.memory.bytes_per_second": [4e11, 8e11]}
    sweep = shardwright.sweep("gpt2", cluster="tpu-v5e:8", vary=vary, progress=lambda *state: told.append(state))
    assert [point["error"] is None for point in sweep.points] == [True, True, False, False]
    assert sweep.best == sweep.points[1] and told[-1] == (4, 4)
    sweep.write_plot(tmp_path / "plot.svg")
    assert xml.dom.minidom.parse(str(tmp_path / "plot.svg")).documentElement.tagName == "svg"


def test_a_notebook_shows_the_report_as_text_within_a_frame():
    page = shardwright.plan("gpt2", cluster="tpu-v5e:4")._repr_html_()
    assert page.count("<") == 2 and "<html" in html.unescape(page)


def test_bad_input_names_its_cause():
    with pytest.raises(shardwright.Error, match="unknown chip `tpu-v9`"):
        shardwright.plan("gpt2", cluster="tpu-v9:4")
    with pytest.raises(shardwright.Error, match="similar argument exists: '--cluster'"):
        shardwright.plan("gpt2", clustr="h100:8")
    assert command("plan", "no-such-file").returncode == 2


def test_diff_plans_programs_and_takes_no_options_for_plans():
    programs, options = (
        [jax.jit(f).trace(*ARGS) for f in (good, bad)],
        {"cluster": "tpu-v5e:8", "strategy": "propagate"},
    )
    plans = [shardwright.plan(program, **options) for program in programs]
    assert shardwright.diff(*programs, **options) == shardwright.diff(*plans)
    with pytest.raises(TypeError, match="`cluster` cannot change a Plan"):
        shardwright.diff(*plans, **options)
    with pytest.raises(TypeError, match="not a Plan; save it"):
        shardwright.explain(plans[0])


def test_a_sweep_takes_a_lone_value():
    sweep = shardwright.sweep("gpt2", seq=64, vary={"parallel": {"dp": 2, "tp": 2}, "batch": 4})
    assert [point["options"] for point in sweep.points] == [{"parallel": "dp=2,tp=2", "batch": "4"}]


def test_the_typed_options_are_the_commands():
    options = set(re.findall(r"^ +--([a-z-]+)", command("verify", "--help").stdout, re.MULTILINE)) - {"json"}
    assert {name.replace("_", "-") for name in shardwright.Options.__annotations__} == options


def test_a_sweep_of_services_picks_the_most_throughput_under_a_limit():
    requests = {"cluster": "tpu-v5e:1", "prompt": 128, "generate": 64}
    limit = shardwright.serve("gpt2", batch=8, **requests)["token_seconds"]
    sweep = shardwright.sweep("gpt2", vary={"batch": [1, 8, 64]}, max_token_time=limit, **requests)
    assert sweep.best["options"] == {"batch": "8"}


def test_ctrl_c_returns_from_a_run_that_never_ends():
    script = """
import _thread, signal, threading, jax, numpy, shardwright
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with none.
forever = jax.jit(lambda x: jax.lax.while_loop(lambda i: i > 0, abs, x)).lower(1).as_text()
try:
    threading.Timer(1, _thread.interrupt_main).start()
    shardwright.run(forever, numpy.int32(1))
except KeyboardInterrupt:
    print("interrupted")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout == "interrupted\n"


def test_bytes_are_no_program():
    with pytest.raises(TypeError, match="not a bytes"):
        shardwright.plan(b"module {}")
