"""A private Slurm cluster of three nodes on loopback, with real daemons."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
from harness import wait_until

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[3]} CPUs=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=2
PartitionName=main Nodes=n1,n2,n3 Default=YES MaxTime=60 State=UP PriorityTier=1
PartitionName=urgent Nodes=n1,n2,n3 MaxTime=60 State=UP PriorityTier=2
"""


class Cluster:
    def __init__(self, folder):
        self.environment = os.environ | {"PATH": PATH, "SLURM_CONF": f"{folder}/slurm.conf"}
        self.daemons = []

    def __call__(self, *command):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout

    @contextlib.contextmanager
    def controller_down(self):
        self.daemons[1].terminate()
        self.daemons[1].wait()
        try:
            yield
        finally:
            self.daemons[1] = psutil.Popen(["slurmctld", "-D"], env=self.environment, stderr=subprocess.DEVNULL)
            wait_until(lambda: "is UP" in self("scontrol", "ping"), 60)

    def idle(self):
        return not self("squeue", "--noheader").strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def private_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder, cluster = Path(name), Cluster(name)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        ports = [free_port() for _ in range(4)]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, user=getpass.getuser()))
        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        munged = ["munged", "--foreground", "--force", *(f"--{key}={folder / file}" for key, file in files.items())]
        daemons = cluster.daemons
        try:
            for command in (munged, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", f"n{n}"] for n in (1, 2, 3))):
                daemons.append(psutil.Popen(command, env=cluster.environment, stderr=subprocess.DEVNULL))
                wait_until((folder / "munge.socket").exists, 10)
            wait_until(
                lambda: cluster("sinfo", "--noheader", "--partition=main", "--format=%D %t").strip() == "3 idle", 60
            )
            yield cluster
        finally:
            cluster("scancel", "--signal=KILL", "--full", "--partition=main")
            for daemon in daemons:
                daemon.kill()
                daemon.wait()
