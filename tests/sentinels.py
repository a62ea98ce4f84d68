"""A primary, its replicas and three Sentinels, on loopback and with passwords."""

from contextlib import ExitStack, closing, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from poolq.local_fleet.fleet import find_redis_server
from poolq.testing.program import Program
from tests.processes import Fleet, Redis, free_port, wait_until

NAME, SECRET, SENTINEL_SECRET = "queue", "s3cr3t", "0th3r"
# Sentinels and replicas have a user of their own, which a test can shut out.
_USERS = [
    *("--user", "default", "on", f">{SECRET}", "~*", "&*", "+@all"),
    *("--user", "peer", "on", ">peer", "~*", "&*", "+@all"),
    *("--masteruser", "peer", "--masterauth", "peer"),
    *("--repl-diskless-sync-delay", 0),
]


class Replicated:
    """`down_after` is in seconds. `tls` is a certificate and its key."""

    def __init__(self, *options, replicas=1, down_after=2, tls=None):
        self.servers, self.sentinels, self._tls = [], [], tls
        with ExitStack() as self._stack:
            self._start(options, replicas, down_after)
            self._stack = self._stack.pop_all()
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels)
        query = f"sentinel_password={SENTINEL_SECRET}" + (f"&ssl_ca_certs={tls[0]}" if tls else "")
        self.url = f"redis{'s' * bool(tls)}+sentinel://:{SECRET}@{hosts}/{NAME}/0?{query}"

    @property
    def primary(self):
        port = self.sentinels[-1].raw.sentinel_master(NAME)["port"]
        return next(each for each in self.servers if each.port == port)

    @property
    def raw(self):
        return self.primary.raw

    keys = Redis.keys

    def await_ready(self):
        """Until any replica could take over."""

        def is_ready(sentinel):
            replicas = sentinel.raw.sentinel_slaves(NAME)
            linked = [
                r for r in replicas if (r["flags"], r["master-link-status"]) == ("slave", "ok")
            ]
            state = sentinel.raw.sentinel_master(NAME)
            found = len(linked), state["num-other-sentinels"], state["flags"]
            return found == (len(self.servers) - 1, 2, "master")

        wait_until(self._is_linked)
        wait_until(lambda: all(map(is_ready, self.sentinels)))

    def cut_off(self, server):
        """From the Sentinels and the replicas, but not from clients."""
        server.raw.execute_command("ACL", "SETUSER", "peer", "off")
        server.raw.client_kill_filter(user="peer")

    def reconnect(self, server):
        server.raw.execute_command("ACL", "SETUSER", "peer", "on")

    def recover(self, killed):
        """Once another has taken its place, starts it again, empty and as a replica."""
        wait_until(lambda: self.primary is not killed)
        killed._command += ["--replicaof", "127.0.0.1", self.primary.port]
        killed.start()
        del killed._command[-3:]
        self.await_ready()

    def close(self):
        self._stack.close()

    def _is_linked(self):
        with suppress(redis.RedisError):
            info = self.raw.info("replication")
            online = [v for v in info.values() if isinstance(v, dict) and v["state"] == "online"]
            return len(online) == len(self.servers) - 1

    def _listening(self, port):
        if not self._tls:
            return ["--port", port, "--bind", "127.0.0.1"]
        files = {"cert": self._tls[0], "key": self._tls[1], "ca-cert": self._tls[0]}
        return [
            *("--port", 0, "--tls-port", port, "--bind", "127.0.0.1"),
            *("--tls-auth-clients", "no", "--tls-replication", "yes"),
            *(word for name, path in files.items() for word in (f"--tls-{name}-file", path)),
        ]

    def _start(self, options, replicas, down_after):
        for _ in range(1 + replicas):
            port = free_port()
            server = Redis(*self._listening(port), *_USERS, *options)
            self._stack.callback(server.close)
            server.port, server.raw = port, _client(server.socket, SECRET)
            if self.servers:
                server.raw.replicaof("127.0.0.1", self.servers[0].port)
            self.servers.append(server)
        wait_until(lambda: self.servers[0].raw.info("replication")["connected_slaves"] == replicas)
        wait_until(
            lambda: all(
                each.raw.info("replication")["master_link_status"] == "up"
                for each in self.servers[1:]
            )
        )
        for _ in range(3):
            self.sentinels.append(self._start_sentinel(down_after))
        self.await_ready()

    def _start_sentinel(self, down_after):
        sentinel = self._stack.enter_context(closing(Program()))
        sentinel.port, socket = free_port(), sentinel.folder / "socket"
        settings = {
            "monitor": f"127.0.0.1 {self.servers[0].port} 2",
            "auth-user": "peer",
            "auth-pass": "peer",
            "down-after-milliseconds": int(down_after * 1000),
            "failover-timeout": 3000,
        }
        lines = [f"sentinel {name} {NAME} {value}" for name, value in settings.items()]
        wait_until(sentinel.folder.exists)
        (config := sentinel.folder / "conf").write_text(
            "\n".join([f"requirepass {SENTINEL_SECRET}", f"unixsocket {socket}", *lines, ""])
        )
        sentinel.run([find_redis_server(), config, "--sentinel", *self._listening(sentinel.port)])
        sentinel.require(socket.exists, "the Sentinel did not start")
        sentinel.raw = _client(str(socket), SENTINEL_SECRET)
        return sentinel


def _client(socket, password):
    """Reconnects, since a Sentinel drops the clients of every server that it reconfigures."""
    retry = Retry(NoBackoff(), 3)
    return redis.Redis(unix_socket_path=socket, password=password, protocol=2, retry=retry)


class ReplicatedFleet(Fleet):
    def __init__(self, *options, **named):
        self._named = named
        super().__init__(*options)

    def _start_redis(self, *options):
        self.redis = Replicated(*options, **self._named)
        return self.redis
