"""A real Slurm cluster of two nodes, made of namespaces with no route out. The nodes share the test's folder."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.hosts import Network
from tests.support.sandbox import wait_until

_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CONFIG = """\
ClusterName=test
SlurmctldHost=node-0
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
# A requeued job waits for its credential to expire.
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=node-[0-1] CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""
# Process 1 of a node. When its input closes it ends, and the kernel ends everything else.
_BOOT = """\
set -e
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs shm /dev/shm
mkdir /run/munge /run/slurmd
for gpu in 0 1 2 3; do mknod /dev/shm/gpu$gpu c 1 3; done
munged --force --key-file="$PWD/munge.key" --log-file=/run/munge/log --seed-file=/run/munge/seed
if [ "$HOSTNAME" = node-0 ]; then slurmctld; fi
slurmd
echo ready
read -r
"""


def unavailable():
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "mpirun")
    if missing := [tool for tool in tools if not shutil.which(tool, path=_PATH)]:
        return f"{', '.join(missing)} not found: install slurm-wlm, munge and openmpi-bin"
    return Network.unavailable()


class Cluster:
    def __init__(self, inits, env):
        self._inits, self._env = inits, env

    def start(self, node, *command, cwd="/", **options):
        enter = ["nsenter", f"--target={self._inits[node]}", "--net", "--uts", "--mount", "--pid", f"--wdns={cwd}"]
        return subprocess.Popen([*enter, *map(str, command)], env=self._env, text=True, **options)

    def ask(self, *command, cwd="/"):
        """What a command prints on the first node."""
        process = self.start(0, *command, cwd=cwd, stdout=subprocess.PIPE)
        output, _ = process.communicate(timeout=60)
        assert process.returncode == 0, command
        return output.strip()

    def submit(self, folder, script):
        (folder / "job.sh").write_text(script)
        return self.ask("sbatch", "--parsable", "--output=job.log", "--open-mode=append", "job.sh", cwd=folder)

    def wait_for(self, job):
        """The job's final state."""

        def final_state():
            time.sleep(0.5)  # the job needs the cores
            state = self.ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")
            return state not in ("PENDING", "RUNNING", "COMPLETING") and state

        return wait_until(final_state, 300)


@contextmanager
def cluster(folder):
    env = {
        "PATH": _PATH,
        "HOME": str(folder),
        "SLURM_CONF": str(folder / "slurm.conf"),
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    (folder / "state").mkdir()
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/shm/gpu[0-3]\n")  # stand-ins, so that --gpus is granted
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    with Network(2) as network, ExitStack() as stack:
        names = "".join(f"{host.address} {host.name}\n" for host in network.hosts)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        inits = []
        for host in network.hosts:
            command = [*host.prefix, "unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", _BOOT]
            boot = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=folder)
            assert stack.enter_context(boot).stdout.readline() == b"ready\n", f"{host.name} did not boot"
            inits.append(psutil.Process(boot.pid).children()[0].pid)
        made = Cluster(inits, env)
        wait_until(lambda: made.ask("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        yield made
