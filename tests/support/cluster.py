"""A login host and three nodes on one machine, with real Slurm and sshd, and a team server.

Each host has a network namespace and a name of its own. They share a disk, and a bridge that leads
nowhere else. All their processes are in one PID namespace, and end with it.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil

from support.basics import BIN, clean_environment, lacks, system_program, wait_for
from support.door import ServerInside
from support.jobs import Job

NODES = ("node1", "node2", "node3")
PACKAGES = {
    "ip": "iproute2", "munged": "munge", "slurmctld": "slurmctld", "slurmd": "slurmd",
    "sbatch": "slurm-client", "sshd": "openssh-server", "mpirun": "openmpi-bin", "pdsh": "pdsh",
}  # fmt: skip
_HOSTS = "127.0.0.1 localhost\n10.77.0.10 login monitor.example.com\n" + "".join(
    f"10.77.0.{number} {name}\n" for number, name in enumerate(NODES, 1)
)
_SET_UP = """
    set -e
    mount -t tmpfs tmpfs /run
    mkdir /run/munge /run/sshd /run/uts
    mount --bind hosts.etc /etc/hosts
    mount --bind ssh_config /etc/ssh/ssh_config
    hostname login
    ip link set lo up
    ip link add eth0 type bridge
    ip address add 10.77.0.10/24 dev eth0
    ip link set eth0 up
    for n in 1 2 3; do
        ip netns add node$n
        ip link add to$n type veth peer name eth0 netns node$n
        ip link set to$n master eth0 up
        ip -n node$n address add 10.77.0.$n/24 dev eth0
        ip -n node$n link set eth0 up
        ip -n node$n link set lo up
        touch /run/uts/node$n
        unshare --uts=/run/uts/node$n hostname node$n
    done
    echo
    read -r _ || true  # bash, as the first process, meanwhile reaps all orphans
"""
_SLURM_CONF = """
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation={folder}/slurm
SlurmdSpoolDir={folder}/slurm/%n
SlurmdPidFile={folder}/slurm/%n.pid
SlurmctldPidFile={folder}/slurm/controller.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_SSH_CONFIG = """
IdentityFile {folder}/key
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
"""
_SSHD_CONFIG = """
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
StrictModes no
PermitRootLogin prohibit-password
PidFile none
SetEnv {variables}
"""


class Cluster:
    def __init__(self):
        if os.geteuid() != 0:
            lacks("needs root, for Slurm and for namespaces")
        for program, package in PACKAGES.items():
            system_program(program, package=package)
        self.folder = Path(tempfile.mkdtemp(prefix="cluster"))  # short, for the paths of sockets
        # What a login on any of the hosts has.
        self.variables = {
            "HOME": self.folder,
            "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURM_CONF": self.folder / "slurm.conf",
            "GLOO_SOCKET_IFNAME": "eth0",
            "DS_ACCELERATOR": "cpu",
            "OMP_NUM_THREADS": 1,
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        }
        self._started = []
        self._write_settings()
        own = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
        self._holder = subprocess.Popen(
            ["unshare", *own, "bash", "-c", _SET_UP],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        [self._first] = psutil.Process(self._holder.pid).children()
        try:
            self._start_services()
        except BaseException:
            self._end()
            raise

    def _write_settings(self):
        variables = " ".join(f"{name}={value}" for name, value in self.variables.items())
        for name, text in [
            ("hosts.etc", _HOSTS),
            ("slurm.conf", _SLURM_CONF),
            ("ssh_config", _SSH_CONFIG),
            ("sshd_config", _SSHD_CONFIG),
        ]:
            (self.folder / name).write_text(text.format(folder=self.folder, variables=variables))
        (self.folder / "slurm").mkdir()
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "key"]
        subprocess.run(keygen, check=True)

    def _start_services(self):
        self.spawn("munged", "-F", "-f", "--key-file=munge.key", "--seed-file=munge.seed")
        self._until_it_works("munge", "-n")
        self.spawn("slurmctld", "-D")
        for node in NODES:
            self.spawn("slurmd", "-D", host=node)
            self.spawn(
                shutil.which("sshd"), "-D", "-e", "-f", self.folder / "sshd_config", host=node
            )
        self.server = ServerInside(self, "--host", "0.0.0.0")
        [admin] = re.findall(r"sw_\S+", self.server.log)
        self.server.http.headers["Authorization"] = f"Bearer {admin}"
        self.url = f"http://monitor.example.com:{self.server.port}"
        create = ("stallwatch", "token", "create", "--role", "ingest")
        self.token = re.search(
            r"sw_\S+", self.run("env", f"STALLWATCH_HOME={self.server.home}", *create)
        )[0]
        (self.folder / ".stallwatch-token").write_text(self.token + "\n")
        for node in NODES:
            self._until_it_works("ssh", node, "true")
        self.until_idle()

    def until_idle(self):
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%T %D") == "idle 3\n", explain=self.log)

    def _until_it_works(self, *command):
        wait_for(lambda: not self._run(command).returncode, explain=self.log)

    def log(self):
        return (self.folder / "log").read_text()

    def inside(self, *command, host="login", directory=None):
        enter = ["nsenter", f"--target={self._first.pid}", "--mount", "--pid", "--net", "--uts"]
        if host != "login":
            enter += ["nsenter", f"--net=/run/netns/{host}", f"--uts=/run/uts/{host}"]
        return [*enter, "env", f"--chdir={directory or self.folder}", *map(str, command)]

    def _run(self, command):
        environment = clean_environment("", **self.variables)
        return subprocess.run(
            self.inside(*command), env=environment, capture_output=True, text=True
        )

    def run(self, *command):
        done = self._run(command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def spawn(self, *command, host="login"):
        with (self.folder / "log").open("a") as log:
            environment = clean_environment("", **self.variables)
            words = self.inside(*command, host=host)
            self._started.append(subprocess.Popen(words, env=environment, stdout=log, stderr=log))

    def close(self):
        try:
            self.server.close()
        finally:
            self._end()

    def _end(self):
        with contextlib.suppress(psutil.Error):
            self._first.kill()
        for process in self._started:
            process.wait()
        self._holder.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


class ClusterJob(Job):
    """A shell script on the login host. Its nodes see its folder, and a file of two `hosts`."""

    def __init__(self, cluster):
        super().__init__(cluster.folder / uuid.uuid4().hex[:8], cluster.server)
        self._cluster = cluster
        (self.folder / "hosts").write_text("node1 slots=1\nnode2 slots=1\n")

    def shell(self, script, **variables):
        cluster = self._cluster
        script = script.replace("http://monitor.example.com:7878", cluster.url)
        script = script.replace("-x STALLWATCH_SERVER", "-x STALLWATCH_NAME -x STALLWATCH_SERVER")
        (self.folder / "job.sh").write_text(script)
        start = "sbatch --wait --output=slurm.out" if "#SBATCH" in script else "bash"
        named = {"STALLWATCH_SERVER": cluster.url, "STALLWATCH_TOKEN": cluster.token}
        command = cluster.inside("sh", "-c", f"exec {start} job.sh", directory=self.folder)
        return self.start(*command, monitored=False, **{**cluster.variables, **named, **variables})

    @property
    def stderr(self):
        batch = self.folder / "slurm.out"
        return super().stderr + (batch.read_text() if batch.exists() else "")

    @property
    def slurm_id(self):
        return self.until(lambda: re.search(r"batch job (\d+)", self.stdout))[1]

    def close(self):
        self._cluster.run("scancel", "--user=root")
        super().close()
        self._cluster.until_idle()
