"""Runs a command in a network namespace that has only loopback, and reports what it tried and left.

There, each attempt to reach another host fails at once, and the kernel counts it. strace would show
more, but it can hang when a process gets SIGKILL just after SIGTERM, as Ray's workers do.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil

from router_service.launch.children import adopt_orphans

UNSHARE = "unshare", "--map-root-user", "--net"
_SIOCSIFFLAGS = 0x8914


def run_isolated(*command, **options):
    arguments = [*UNSHARE, sys.executable, "-P", __file__, *map(str, command)]
    return json.loads(subprocess.check_output(arguments, **options))


def _strays():
    """Packets that had no route, and datagrams that nobody took, as a local DNS query would be."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    if (version_6 := Path("/proc/net/snmp6")).exists():
        counters |= dict(map(str.split, version_6.read_text().splitlines()))
    watched = "Ip:OutNoRoutes", "Udp:NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts"
    return sum(int(counters.get(name, 0)) for name in watched)


def _main():
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))  # loopback is still down, so this has no route either
        assert _strays() == 1, "the kernel does not count attempts"
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))
    adopt_orphans()
    status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
    children = psutil.Process().children(recursive=True)
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    print(json.dumps({"status": status, "strays": _strays() - 1, "left": list(map(str, alive))}))
    for child in alive:
        child.kill()


if __name__ == "__main__":
    _main()
