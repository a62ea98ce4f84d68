"""Runs the commands and environments of docker-compose.yml as plain processes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import redis
import yaml
from PIL import Image

import poolq
from tests import s3
from tests.processes import ROOT, free_port, wait_until

PASSWORD = "correct0horse"


def services():
    def interpolate(match):
        if match[0] == "$$":
            return "$"
        return PASSWORD if match[1] in ("REDIS_PASSWORD", "AWS_SECRET_ACCESS_KEY") else match[2]

    text = (ROOT / "docker-compose.yml").read_text()
    return yaml.safe_load(re.sub(r"\$\$|\$\{(\w+):[-?]([^}]*)\}", interpolate, text))["services"]


def test_the_services_pool_the_examples(tmp_path):
    port, s3_port, defined = free_port(), free_port(), services()
    (tmp_path / "data").mkdir()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "poolq").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m poolq "$@"\n')
    (tmp_path / "bin" / "poolq").chmod(0o755)

    ports = s3.weed_ports()
    listen = " ".join([f"-s3.ip.bind=127.0.0.1 -s3.port={s3_port}", *s3.weed_flags(ports, ".")])

    def options(name):
        """Only the address changes: the compose network's becomes a free port on loopback."""
        own = {
            variable: value.replace("@redis:6379", f"@127.0.0.1:{port}").replace(
                "//s3:8333", f"//127.0.0.1:{s3_port}"
            )
            for variable, value in defined[name]["environment"].items()
        }
        own |= {"REDIS_PORT": str(port), "REDIS_BIND": "127.0.0.1"}
        own["S3_MASTER"] = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        own |= {"S3_LISTEN": listen, "POOLQ_STORE_RETRY_SECONDS": "90"}
        path = f"{tmp_path / 'bin'}:{os.path.dirname(s3.WEED or '/bin/')}:{os.environ['PATH']}"
        return {"env": os.environ | own | {"PATH": path}, "cwd": tmp_path}

    def healthy(name):
        kind, *check = defined[name]["healthcheck"]["test"]
        return subprocess.run(check, shell=kind == "CMD-SHELL", **options(name)).returncode == 0

    with ExitStack() as stack:

        def start(name):
            process = stack.enter_context(
                subprocess.Popen(defined[name]["command"], **options(name))
            )
            stack.callback(process.send_signal, signal.SIGTERM)
            if "healthcheck" in defined[name]:
                wait_until(lambda: healthy(name))

        start("redis")
        start("worker")
        subprocess.run(
            defined["producer"]["command"], check=True, timeout=90, **options("producer")
        )
        submit = [
            "poolq",
            "submit",
            "--mode=max",
            "--kernel=2",
            "--profile",
            "examples/cell.png",
            "-o",
        ]
        subprocess.run([*submit, "data/a.png"], check=True, **options("producer"))
        places = ["data/b.png"]
        if s3.WEED:
            server = stack.enter_context(
                subprocess.Popen(
                    [*defined["s3"]["entrypoint"], *defined["s3"]["command"]], **options("s3")
                )
            )
            stack.callback(s3.remove_sockets, ports)
            stack.callback(server.kill)
            wait_until(lambda: healthy("s3"))
            places.append("s3://data/b.png")
        for place in places:
            done = subprocess.run(
                [*submit[:-2], "data/a.png", "-o", place],
                capture_output=True,
                text=True,
                **options("producer"),
            )
            assert done.returncode == 0, done.stderr
            assert len(re.findall("(load|store) +EXECUTED +file", done.stdout)) == 2, done.stderr
        with redis.Redis("127.0.0.1", port, password=PASSWORD, decode_responses=True) as server:
            config = server.config_get("appendonly", "maxmemory-policy", "requirepass")
    assert config == {
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
        "requirepass": PASSWORD,
    }
    assert np.asarray(Image.open(tmp_path / "out" / "cell.png")).shape == (165, 138)


def test_the_failover_profile_replaces_its_primary(tmp_path):
    defined, first = services(), free_port()
    with ExitStack() as stack:

        def start(name, port):
            (folder := tmp_path / str(port)).mkdir()
            own = defined[name]["environment"] | {
                "REDIS_PORT": str(port),
                "REDIS_BIND": "127.0.0.1",
            }
            own |= {"REDIS_PRIMARY": f"127.0.0.1 {first}"} if "REDIS_PRIMARY" in own else {}
            options = {"env": os.environ | own, "cwd": folder, "stdout": subprocess.DEVNULL}
            process = stack.enter_context(subprocess.Popen(defined[name]["command"], **options))
            stack.callback(process.kill)
            check = defined[name]["healthcheck"]["test"][1]
            wait_until(lambda: subprocess.run(check, shell=True, **options).returncode == 0)
            return process, redis.Redis("127.0.0.1", port, password=PASSWORD, protocol=2)

        (primary, _), (_, replica) = start("redis", first), start("replica", free_port())
        wait_until(lambda: replica.info("replication")["master_link_status"] == "up")
        ports = [free_port() for _ in range(defined["sentinel"]["deploy"]["replicas"])]
        for _, each in [start("sentinel", port) for port in ports]:
            wait_until(lambda each=each: each.sentinel_master("poolq")["num-other-sentinels"] == 2)
        client = poolq.connect(f"redis+sentinel://:{PASSWORD}@127.0.0.1:{ports[0]}/poolq/0")
        job = client.submit([1, 2], poolq.Pooling("max", 2))
        primary.kill()
        assert job.cancel()
        assert replica.info("replication")["role"] == "master"


def test_redis_is_published_on_loopback_only_and_images_are_not_root():
    defined = services()
    assert all(
        port.startswith("127.0.0.1:") for s in defined.values() for port in s.get("ports", ())
    )
    for service in defined.values():
        if "build" in service:
            assert "\nUSER poolq\n" in (ROOT / service["build"]["dockerfile"]).read_text()
