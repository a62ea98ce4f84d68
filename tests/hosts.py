"""Hosts that are network namespaces. The machine's own network is neither joined nor changed."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path


class Unavailable(Exception):
    """This process may not make such a network."""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    """A namespace with one cable, to a port of the switch. `launcher` runs a command there."""

    def __init__(self, namespace, switch, number):
        self.address = f"192.0.2.{number}"  # A range that is reserved for examples.
        self.launcher = ("ip", "netns", "exec", namespace)
        self._switch, self._port = switch, f"port{number}"
        peer = ("peer", "name", "eth0", "netns", namespace)
        ip("-n", switch, "link", "add", "name", self._port, "up", "type", "veth", *peer)
        ip("-n", namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        ip("-n", namespace, "link", "set", "dev", "eth0", "up")
        self.heal()

    def cut(self):
        """Drops its packets in silence: its link stays up, so neither end is told."""
        ip("-n", self._switch, "link", "set", "dev", self._port, "nomaster")

    def heal(self):
        ip("-n", self._switch, "link", "set", "dev", self._port, "master", "switch")


@contextmanager
def network(size):
    """Gives `size` hosts on one switch, which has a namespace of its own."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise Unavailable("needs root, and iproute2's ip")
    with ExitStack() as stack:

        def namespace():
            name = f"poolq-test-{secrets.token_hex(6)}"
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)  # Its devices go with it.
            return name

        try:
            switch = namespace()
            ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
            ip("-n", switch, "link", "add", "name", "probe", "type", "veth")
            ip("netns", "exec", switch, "true")
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"needs network namespaces: {error.stderr.decode()}") from None
        yield [Host(namespace(), switch, number) for number in range(1, size + 1)]


def with_private(folder):
    """A launcher whose command has a `folder` and a /dev/shm that no other process has."""
    script = 'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && exec "$@"'
    return ("unshare", "--mount", "--propagation", "private", "sh", "-c", script, folder)


def as_seen_by(pid, path):
    return Path(f"/proc/{pid}/root{path}")


def is_retransmitting(pid):
    """Whether that process's host has sent something twice over TCP, and still has no answer."""
    _, *sockets = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()
    return any(int(line.split()[6], 16) for line in sockets)
