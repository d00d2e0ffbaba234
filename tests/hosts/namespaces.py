"""Two network namespaces joined by a veth pair: hosts that share a name and files, but no sockets."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass

import pytest

from tests.ranks import init_group, run_placed

INTERFACE = "link0"
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_MS_REC, _MS_SLAVE, _MNT_DETACH = 0x4000, 0x80000, 2


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout


def _enter(namespace):
    """As `ip netns exec` does. UCX finds the interfaces in /sys, so that must be this namespace's."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        assert result == 0, os.strerror(ctypes.get_errno())

    with open(f"/run/netns/{namespace}") as file:
        check(libc.setns(file.fileno(), _CLONE_NEWNET))
    check(libc.unshare(_CLONE_NEWNS))
    check(libc.mount(b"", b"/", None, ctypes.c_ulong(_MS_SLAVE | _MS_REC), None))
    check(libc.umount2(b"/sys", _MNT_DETACH))
    check(libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None))


def _bring_up(names):
    for host, name in names.items():
        _ip("-n", name, "address", "add", f"{ADDRESSES[host]}/24", "dev", INTERFACE)
        _ip("-n", name, "link", "set", "lo", "up")
        _ip("-n", name, "link", "set", INTERFACE, "up")
    for name in names.values():  # The kernel takes up to a second, and UCX takes only running interfaces.
        while json.loads(_ip("-n", name, "-json", "link", "show", INTERFACE))[0]["operstate"] != "UP":
            time.sleep(0.02)


@dataclass(frozen=True)
class Link:
    namespaces: dict[str, str]

    def command(self, host, *words):
        return ["ip", "netns", "exec", self.namespaces[host], *words]

    def bytes_each_way(self):
        (facts,) = json.loads(_ip("-n", self.namespaces["a"], "-json", "-stats", "link", "show", INTERFACE))
        return facts["stats64"]["tx"]["bytes"], facts["stats64"]["rx"]["bytes"]

    def cut(self):
        _ip("-n", self.namespaces["b"], "link", "set", INTERFACE, "down")

    def put_behind_bridges(self):
        """The bridge takes the link's name and address."""
        for name in self.namespaces.values():
            _ip("-n", name, "address", "flush", INTERFACE)
            _ip("-n", name, "link", "set", INTERFACE, "down")
            _ip("-n", name, "link", "set", INTERFACE, "name", "port0")
            _ip("-n", name, "link", "add", INTERFACE, "type", "bridge")
            _ip("-n", name, "link", "set", "port0", "master", INTERFACE, "up")
        _bring_up(self.namespaces)

    def throttle(self, rate):
        shaper = ["tbf", "rate", rate, "burst", "64kb", "limit", "8mb"]
        for name in self.namespaces.values():
            command = ["tc", "-n", name, "qdisc", "add", "dev", INTERFACE, "root", *shaper]
            if (result := subprocess.run(command, capture_output=True, text=True, timeout=30)).returncode:
                pytest.skip(f"cannot slow a link down: {result.stderr.strip()}")

    def run(self, body, placement, **options):
        """Runs ranks in the namespaces, where nothing tells them which host they are on."""

        def body_in_namespace(rank):
            _enter(self.namespaces[placement[rank]])
            init_group(rank, len(placement), timeout=600)
            return body(rank)

        env = {"MYEXT_HOST_ID": "", "GLOO_SOCKET_IFNAME": INTERFACE}
        return run_placed(body_in_namespace, placement, backend=None, env=env, **options)


@contextlib.contextmanager
def linked_namespaces():
    if shutil.which("ip") is None:
        pytest.skip("making network namespaces needs iproute2")
    names = {host: f"myext-test-{secrets.token_hex(4)}-{host}" for host in ADDRESSES}
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names.values():
                _ip("netns", "add", name)
                cleanup.callback(_ip, "netns", "delete", name)
            peer = ["peer", "name", INTERFACE, "netns", names["b"]]
            _ip("-n", names["a"], "link", "add", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make linked network namespaces: {error.stderr.strip()}")
        _bring_up(names)
        yield Link(names)
