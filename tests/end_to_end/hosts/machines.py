"""Machines for `ray up`: each has its own address, name, home, /tmp, /dev/shm, processes and sshd."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.hosts import SWITCH_ADDRESS, Network

REPOSITORY = Path(__file__).parents[3]
SSHD = "/usr/sbin/sshd"
PROXY_PORT = 3128


def unavailable():
    if missing := [tool for tool in (SSHD, "ssh", "rsync") if not shutil.which(tool)]:
        return f"{', '.join(missing)} not found: install openssh-server and rsync"
    return Network.unavailable()


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


def socket_on(host, open_socket):
    """A socket stays in the namespace of the thread that opened it."""
    with ThreadPoolExecutor(1, initializer=host.enter) as pool:
        return pool.submit(open_socket).result()


def _furnish(folder, network, key):
    for name in ("home", "tmp"):
        (folder / name).mkdir(parents=True)
    names = "".join(f"{host.address} {host.name}\n" for host in network.hosts)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    (folder / "passwd").write_text(f"root:x:0:0::{folder}/home:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n")
    proxy = f"http://{SWITCH_ADDRESS}:{PROXY_PORT}"
    (folder / "sshd_config").write_text(
        f"HostKey {make_key(folder / 'host_key')}\n"
        f"AuthorizedKeysFile {key}.pub\n"
        f"SetEnv http_proxy={proxy} https_proxy={proxy} no_proxy=127.0.0.1,localhost\n"
        "PermitRootLogin prohibit-password\nPasswordAuthentication no\nStrictModes no\nUseDNS no\nPidFile none\n"
        "KexAlgorithms curve25519-sha256\n"
    )


def _boot_script(folder, shm):
    """Process 1 of the machine. When its input closes it ends, and the kernel ends everything else."""
    commands = []
    for kept in {Path(path).resolve() for path in (REPOSITORY, sys.prefix, sys.base_prefix)}:
        if kept.is_relative_to("/tmp"):  # the installed software must stay in sight
            inside = folder / kept.relative_to("/")
            commands += [["mkdir", "-p", inside], ["mount", "--rbind", kept, inside]]
    commands += [
        ["mount", "--bind", folder / "hosts", "/etc/hosts"],
        ["mount", "--bind", folder / "passwd", "/etc/passwd"],
        ["mount", "-t", "tmpfs", "-o", f"size={shm}", "shm", "/dev/shm"],
        ["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"],
        ["mkdir", "/run/sshd"],
        ["mount", "--rbind", folder / "tmp", "/tmp"],
        [SSHD, "-f", folder / "sshd_config", "-E", folder / "sshd.log"],
    ]
    return " && ".join(shlex.join(map(str, command)) for command in commands) + " && read -r"


@contextmanager
def machine(network, index, folder, key, shm, prefix=()):
    host = network.hosts[index]
    _furnish(folder, network, key)
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = [*prefix, *host.prefix, *namespaces, "bash", "-c", _boot_script(folder, shm)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env={"PATH": os.environ["PATH"]}, cwd="/") as boot:
        deadline = time.monotonic() + 20
        while True:
            try:
                socket_on(network.switch, lambda: socket.create_connection((host.address, 22), 1)).close()
                break
            except OSError:
                assert boot.poll() is None and time.monotonic() < deadline, f"sshd did not start on {host.name}"
                time.sleep(0.05)
        yield
