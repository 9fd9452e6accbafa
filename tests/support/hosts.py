"""Test hosts: network, PID and mount namespaces on one bridge, each with an sshd and no route out.

A host's first process reads a pipe from this one, so it ends when the test does, however that is.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from moeray.machine import kernel_cache
from tests.support.requirements import require, require_programs
from tests.support.served import is_alive

CHECKOUT = Path(__file__).parents[2]
SSHD = "/usr/sbin/sshd"
UNSHARE = "unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"
_SUBNET = f"198.18.{os.getpid() % 256}"  # in the range that is set aside for benchmarks

# Each has a /tmp of its own, through which the folders in "$@" still show.
_BOOT = f"""
set -e
for path in "$@"; do mkdir -p ".$path" && mount --bind "$path" ".$path"; done
mount --rbind tmp /tmp
mount --types tmpfs none /run && mkdir /run/sshd
for file in hosts passwd; do mount --bind $file /etc/$file; done
hostname "$(basename "$PWD")"
ip link set lo up
{SSHD} -f "$PWD/sshd_config" -E "$PWD/sshd.log"
echo ready
cat
exit  # or cat would take the place of this shell, which reaps orphans
"""


def require_hosts():
    require_programs(SSHD, "ssh", "rsync", "ip", "nsenter", "pgrep")
    trial = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "bridge"], capture_output=True)
    require(trial.returncode == 0, "the right to make namespaces")


@dataclass
class Host:
    folder: Path
    number: int
    _process: subprocess.Popen = field(default=None, repr=False)

    @property
    def address(self):
        return f"{_SUBNET}.{self.number}"

    @property
    def home(self):
        return self.folder / "home"

    def boot(self):
        shown = {
            path
            for path in (CHECKOUT, Path(sys.prefix), kernel_cache())
            if path.is_relative_to("/tmp")
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*UNSHARE, "bash", "-c", _BOOT, "boot", *sorted(shown)]
        self._process = subprocess.Popen(command, cwd=self.folder, text=True, **pipes)
        assert self._process.stdout.readline() == "ready\n"
        (self.init,) = psutil.Process(self._process.pid).children()

    def power_off(self):
        """The kernel ends the rest of a PID namespace with its first process."""
        if self._process:
            self._process.kill()  # and with it that first process
            self._process.communicate()
            self._process = None

    def command(self, script):
        variables = [f"{name}={value}" for name, value in _variables().items()]
        enter = "nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount", "--uts"
        return [*enter, "env", "-i", f"HOME={self.home}", *variables, "bash", "-c", f"cd; {script}"]

    def run(self, script, timeout=400):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        result = subprocess.run(self.command(script), text=True, timeout=timeout, **options)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def programs(self):
        """What runs there, besides its first processes and its sshd."""
        names = []
        for process in filter(is_alive, self.init.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if process.name() not in ("cat", "sshd", "ssh"):
                    names.append(" ".join(process.cmdline()))
        return names


class Network:
    """The operator's host has the bridge. This process is on it too, as a client."""

    def __init__(self, folder):
        self.key = folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        names = "operator", "head", "worker-1", "worker-2"
        self.hosts = [Host(folder / name, 10 + number) for number, name in enumerate(names)]
        self.operator, self.head, *self.workers = self.hosts
        for host in self.hosts:
            self._furnish(host)

    def __enter__(self):
        self.operator.boot()
        self.operator.run(
            f"ip link add lan up type bridge; ip address add {self.operator.address}/24 dev lan"
        )
        self._plug(1, f"moeray{os.getpid()}", os.getpid(), _run_here)
        for host in self.head, *self.workers:
            self.power_on(host)
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.power_off()

    def power_on(self, host):
        # Unclosed connections can keep the namespace of its last life, and with it the cable.
        self.operator.run(f"ip link delete port{host.number} || true")
        host.boot()
        self._plug(host.number, "eth0", host.init.pid, host.run)

    def set_cable(self, host, state):
        self.operator.run(f"ip link set port{host.number} {state}")

    def _plug(self, number, name, namespace, run):
        bridge_end = f"port{number} netns {self.operator.init.pid}"
        _run_here(f"ip link add {bridge_end} type veth peer name {name} netns {namespace}")
        self.operator.run(f"ip link set port{number} master lan up")
        run(f"ip address add {_SUBNET}.{number}/24 dev {name} && ip link set {name} up")

    def _furnish(self, host):
        """As a user's machine is once pip has the dependencies, which nothing here could fetch."""
        (host.folder / "tmp").mkdir(parents=True)
        environment = host.home / ".moeray/venv"
        venv.create(environment, symlinks=True)
        packages = Path(sysconfig.get_path("purelib"))
        (environment / packages.relative_to(sys.prefix) / "outer.pth").write_text(f"{packages}\n")
        for name in "pip", "ray", "serve":
            _, body = Path(sys.executable).with_name(name).read_text().split("\n", 1)
            write_program(environment / "bin" / name, f"#!{environment}/bin/python\n{body}")
        others = Path("/etc/passwd").read_text().splitlines()[1:]
        variables = " ".join(shlex.quote(f"{name}={value}") for name, value in _variables().items())
        files = {
            "hosts": ["127.0.0.1 localhost", *(f"{h.address} {h.folder.name}" for h in self.hosts)],
            "passwd": [f"root:*:0:0::{host.home}:/bin/bash", *others],
            "sshd_config": [
                f"HostKey {self.key}",
                f"AuthorizedKeysFile {self.key}.pub",
                "StrictModes no",
                f"SetEnv {variables}",
            ],
        }
        for name, lines in files.items():
            (host.folder / name).write_text("\n".join([*lines, ""]))


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def _run_here(script):
    subprocess.run(script, shell=True, check=True)


def _variables():
    return {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "MOERAY_KERNEL_CACHE": kernel_cache(),
        "MOERAY_DEVICE": "cpu",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": 1,
        "PIP_NO_BUILD_ISOLATION": 0,  # which turns isolation off
        "RAY_USAGE_STATS_ENABLED": 0,
        # Nothing listens there, and nothing of ours may need it.
        **dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9"),
    }
