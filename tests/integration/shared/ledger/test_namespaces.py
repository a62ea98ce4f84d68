"""Fleets that share one Redis."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest
import redis

import poolq
from poolq_shared.config.worker_settings import resolve_url
from tests.marks import MAX2, SMALL, assert_max2, plain
from tests.processes import ROOT, Redis, Worker, cli, free_port, wait_until


def pinged(url, namespace):
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "poolq_worker.app",
        "inspect",
        "ping",
        "-t",
        "3",
    ]
    env = os.environ | {"POOLQ_REDIS_URL": url, "POOLQ_NAMESPACE": namespace}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return re.findall(r"-> +(\S+): OK", done.stdout)


def test_fleets_see_nothing_of_each_other_and_the_documented_acl_confines_one(tmp_path):
    line = re.search(r"^ACL SETUSER .*", (ROOT / "docs/deployment.md").read_text(), re.M)[0]
    with closing(Redis(tcp=True)) as server, ExitStack() as stack:
        server.raw.execute_command(*line.split())
        confined = f"redis://imaging:password@127.0.0.1:{server.port}/0"
        team = stack.enter_context(poolq.connect(confined, namespace="imaging"))
        usual = stack.enter_context(poolq.connect(server.url))
        idle = stack.enter_context(poolq.connect(server.url, namespace="imaging2"))
        flags = ("--namespace", "imaging", *SMALL, "--allow", tmp_path)
        own = stack.enter_context(closing(Worker(confined, *flags))).await_ready(team)
        other = stack.enter_context(closing(Worker(server.url, "--nireq", 1))).await_ready(usual)
        waiting = idle.submit(plain(), MAX2)

        np.save(tmp_path / "x.npy", large := plain(0, (1024, 1024)))
        batch = team.map([plain(), large], MAX2)
        assert_max2(batch.results(60), [plain(), large])
        tiled = team.submit(tmp_path / "x.npy", MAX2, out=tmp_path / "y.npy").outcome(60)
        assert_max2([np.load(tiled.output)], [large])
        assert (tiled.worker, usual.submit(plain(), MAX2).outcome(60).worker) == (
            own.name,
            other.name,
        )
        assert [[each.name for each in c.workers()] for c in (team, usual, idle)] == [
            *([own.name], [other.name], [])
        ]
        assert usual.batch(batch.id).wait(0) == poolq.StatusCode.NOT_FOUND
        assert waiting.status() == poolq.StatusCode.INFER_NOT_STARTED

        for arguments, env in [(("--namespace", "imaging"), "imaging2"), ((), "imaging")]:
            env = os.environ | {"POOLQ_NAMESPACE": env}
            shown = cli("status", "--json", "--redis", confined, *arguments, env=env).stdout
            assert [each["name"] for each in json.loads(shown)["workers"]] == [own.name]
            assert waiting.id[:16] not in shown
        assert (pinged(confined, "imaging"), pinged(server.url, "")) == ([own.name], [other.name])

        assert server.raw.acl_log() == []
        for words in ("worker", "-d", "CPU"), ("status",):
            refused = cli(*words, "--redis", confined)
            assert (refused.returncode, "--namespace" in refused.stderr) == (1, True)
        refused = cli("worker", "--redis", f"{confined[:-1]}1", "--namespace", "imaging")
        assert (refused.returncode, "poolq-imaging:/1.celery.pidbox" in refused.stderr) == (1, True)
        with (
            poolq.connect(confined) as astray,
            pytest.raises(poolq.GeneralError, match="--namespace"),
        ):
            astray.submit(plain(), MAX2)
        assert {key.split(":")[0] for key in server.keys("*")} == {
            *("poolq", "poolq-imaging", "poolq-imaging2")
        }
        for name in ("", "imaging2"):
            with pytest.raises(poolq.GeneralError):
                poolq.connect(confined, namespace=name).workers()
        with redis.Redis.from_url(confined, protocol=2) as raw:
            for command in (("SCAN", 0), ("PSUBSCRIBE", "*"), ("SCRIPT", "FLUSH")):
                with pytest.raises(redis.exceptions.NoPermissionError):
                    raw.execute_command(*command)


def test_the_argument_beats_the_url_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("POOLQ_NAMESPACE", "env")
    assert resolve_url("redis://h") == "redis://h?namespace=env"
    assert resolve_url("redis://h?namespace=url&db=1") == "redis://h?namespace=url&db=1"
    assert (
        resolve_url(resolve_url("redis://h?namespace=url&db=1", "")) == "redis://h?db=1&namespace="
    )
    with poolq.local("CPU", nireq=1) as client:
        assert len(poolq.connect(client.url).workers()) == 1


@pytest.mark.parametrize("name", ["a:b", "a b", "a*", "é", "x" * 65, "a'", 3])
def test_a_name_that_could_reach_other_keys_is_refused(name):
    with pytest.raises(poolq.ParameterMismatch, match="namespace"):
        poolq.connect("unix:///nonexistent", namespace=name)
    with pytest.raises(poolq.ParameterMismatch, match="namespace"):
        poolq.connect(f"unix:///nonexistent?namespace={name}:")


def test_a_cluster_is_refused_by_name():
    with closing(
        Redis("--cluster-enabled", "yes", "--cluster-port", free_port(), tcp=True)
    ) as node:
        node.raw.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: "ok" in str(node.raw.execute_command("CLUSTER INFO")["cluster_state"]))
        for url in (node.url, node.url[:-1] + "2"):
            with pytest.raises(poolq.GeneralError, match=r"cluster mode.*redis\+sentinel://"):
                poolq.connect(url)
        for command in ("worker", "status"):
            done = cli(command, "--redis", node.url)
            assert (done.returncode > 0, "cluster mode" in done.stderr) == (True, True)
