"""The scripts in deploy/slurm under a real Slurm of one node, in namespaces of its own. `make test-slurm` runs this."""

import contextlib
import logging
import os
import shutil
import subprocess
import threading
import time

import numpy as np
import pytest
from containers import container, publish
from joiners import Joiners
from namespaces import hosts

import farhand as fh

from support import ROOT, TASK_0, wait_until

pytestmark = pytest.mark.timeout(400)

DATA = np.random.default_rng(0).normal(size=(3000, 40))
NODE = "node"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={node}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={node} CPUs=4
PartitionName=spot Nodes={node} Default=YES PriorityTier=1 GraceTime=100
PartitionName=urgent Nodes={node} PriorityTier=2 PreemptMode=OFF
"""
# Whatever a daemon starts ends with it, since it is the first process of a namespace.
APART = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", 'hostname "$0"; "$@" & wait', NODE]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A host on which Slurm's commands reach these daemons, and no others."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(node=NODE, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # None is used, but slurmd would look for one.
    (folder / "spool").mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge = ["--socket=/run/munge.socket", *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))]
    # Slurm resolves no name on a host that has only loopback, so there is a second host to have a link to.
    with hosts(2) as (host, _), contextlib.ExitStack() as stack:
        place = container(host, folder, env={"SLURM_CONF": folder / "slurm.conf"})
        publish(folder, {NODE: host})
        for name, *options in (["munged", "--foreground", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            program = shutil.which(name, path=path) or pytest.fail(f"{name} is missing. Install slurm-wlm and munge")
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            daemon = subprocess.Popen(place.command(*APART, program, *options), stdout=log, stderr=log, cwd=folder)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
            wait_until((place.root / "run/munge.socket").exists, timeout=60)
        wait_until(lambda: place.run("sinfo", "--noheader", "--format=%t").strip() == "idle", timeout=60)
        yield place


def slurm(*words):
    return subprocess.check_output(list(map(str, words)), text=True, timeout=100).strip()


def submit(folder, *words):
    return slurm("sbatch", "--parsable", f"--chdir={folder}", *words)


def jobs():
    """The states of those that have not ended."""
    return dict(line.split() for line in slurm("squeue", "--noheader", "--array", "--format=%i %T").splitlines())


def hasten(job):
    """Slurm holds a requeued job back for two minutes, and refuses one that starts within the same second."""
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def until(condition):
    return wait_until(lambda: condition() or time.sleep(0.2), timeout=90)


def compute(pool, goes_on):
    x = fh.asarray(DATA, device=pool)
    total, rng, steps = fh.Variable(np.zeros_like(DATA), device=pool), fh.random.default_rng(1, device=pool), 0
    while goes_on(steps):
        x[1:-1] = (x[:-2] + x[2:]) / 2 + rng.normal(size=x[1:-1].shape)
        total.assign_add(x - x.mean(axis=0))
        if (steps := steps + 1) % 5 == 0:
            total.sum().item()
    return steps, [array.tobytes() for array in fh.fetch([x, total])]


def outlive_the_first_workers(folder):
    script, cluster, said, failures = ROOT / "deploy/slurm/workers.sbatch", folder / "cluster", [], []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("farhand").addHandler(handler)

    def has(count):
        until(lambda: len(pool.tasks) == count == len(list(cluster.glob("worker.*"))))

    def disturb():
        try:
            array = submit(folder, "--array=0-2", script, cluster)
            has(4)
            # A handover may be slow, so a worker that is still needed has to outlast Slurm's signals and srun's own.
            with fh.connect(cluster) as other, other.as_current():
                named = fh.ones(2, device=TASK_0)
                slurm("scancel", first)
                until(lambda: TASK_0 not in pool.tasks)
                for _ in range(2):
                    Joiners(cluster).await_heartbeat(TASK_0)
                assert named.tolist() == [1, 1]
            has(3)
            slurm("scontrol", "requeue", f"{array}_0")
            has(2)
            until(lambda: jobs()[f"{array}_0"] == "PENDING")
            hasten(f"{array}_0")
            has(3)
            urgent = submit(folder, "--partition=urgent", "--cpus-per-task=2", "--wrap=sleep 600")
            has(2)
            until(lambda: jobs()[urgent] == "RUNNING")
            (preempted,) = (job for job, state in jobs().items() if state == "PENDING")
            slurm("scancel", urgent)
            hasten(preempted)
            has(3)
        except BaseException as error:
            failures.append(error)

    try:
        first = submit(folder, "--array=0", script, cluster)
        with fh.connect(cluster, min_tasks=1, timeout=90) as ctx:
            said.clear()
            pool, thread = ctx.pool(split_bytes=0, tolerate=0), threading.Thread(target=disturb, daemon=True)
            steps, found = compute(
                pool, lambda step: thread.start() or True if step == 5 else step < 5 or thread.is_alive()
            )
            if failures:
                raise failures[0]
            assert (pool.stats().recoveries, pool.stats().ops_replayed, said) == (0, 0, [])
            assert compute(ctx.pool(split_bytes=0, gather_bytes=1), lambda step: step < steps)[1] == found
    finally:
        slurm("scancel", "--name=farhand-workers")
        slurm("scancel", "--partition=urgent")
        until(lambda: not jobs())
    assert os.listdir(cluster) == ["cluster.pem"]


def test_a_job_array_joins_a_program_that_outlives_a_cancel_a_requeue_and_a_preemption(node, tmp_path):
    node.call(outlive_the_first_workers, tmp_path, timeout=350)


def test_a_worker_is_warned_of_its_time_limit(node, tmp_path):
    script, cluster = ROOT / "deploy/slurm/workers.sbatch", tmp_path / "cluster"
    job = node.run("sbatch", "--parsable", f"--chdir={tmp_path}", "--output=out", "--array=0", script, cluster).strip()
    until(lambda: (tmp_path / "out").exists() and " is ready at " in (tmp_path / "out").read_text())
    node.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: not node.run("squeue", "--noheader"))  # It gives up well before the limit.
    said = (tmp_path / "out").read_text()
    assert ("STEP" in said, "TIME LIMIT" in said, list(cluster.glob("worker.*"))) == (True, False, [])


def test_the_batch_script_runs_a_program_beside_its_workers(node, tmp_path):
    script, check = ROOT / "deploy/slurm/farhand.sbatch", ROOT / "deploy/check.py"
    node.run("sbatch", "--wait", f"--chdir={tmp_path}", "--output=out", "--ntasks=2", script, "python", check)
    assert "all 2 tasks" in (tmp_path / "out").read_text()
    assert os.listdir(tmp_path) == ["out"]
