"""The files in deploy/ pass their schemas, and their command lines and the guide's make working clusters."""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import textwrap
import tomllib

import kubernetes_validate
import pytest
import yaml
from containers import BIN, container, publish, serving
from joiners import backdate
from namespaces import cut, hosts

import farhand as fh
from farhand._cli import main
from farhand.cluster.joining.folder import Folder

from support import PS, ROOT, run_python

DEPLOY = ROOT / "deploy"
COMPOSE = DEPLOY / "compose/compose.yaml"
UNIT = DEPLOY / "systemd/farhand-worker@.service"
MANIFESTS = [item for path in sorted(DEPLOY.glob("kubernetes/*")) for item in yaml.safe_load_all(path.read_text())]

SCP = """#!/bin/bash
host=${!#}
cp "${@:1:$#-1}" "$HOME/../${host%:}/"
"""


def manifests(kind):
    return [item for item in MANIFESTS if item["kind"] == kind]


@pytest.fixture
def credentials(tmp_path):
    assert main(["keygen", str(tmp_path / "cluster.pem")]) == 0
    return tmp_path / "cluster.pem"


def test_the_guide_leads_to_a_working_cluster(tmp_path):
    page = (ROOT / "docs/deployment.md").read_text()
    blocks = re.findall(r"```sh\n( +# On ([0-9.]+)\n.*?) +```", page, re.S)
    (tmp_path / "scp").write_text(SCP)
    (tmp_path / "scp").chmod(0o755)
    with hosts(3) as made:
        machines = {}
        for host in made:
            (home := tmp_path / host.address).mkdir()
            env = {"HOME": home, "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}"}
            machines[host.address] = container(host, tmp_path, env=env)
        prepare, *workers, compute = (machines[at].command("bash", "-ec", textwrap.dedent(text)) for text, at in blocks)
        subprocess.run(prepare, check=True)
        with serving(*workers):
            assert subprocess.check_output(compute, text=True, timeout=60) == "54.0\n"


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_manifests_pass_the_kubernetes_schemas(version):
    for manifest in MANIFESTS:
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    (job,) = manifests("Job")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**job, "spec": {**job["spec"], "backofLimit": 1}}, version, strict=True)


def test_pods_run_as_the_images_user_who_is_not_root():
    user = int(re.search(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    for owner in manifests("StatefulSet") + manifests("Deployment") + manifests("Job"):
        assert owner["spec"]["template"]["spec"]["securityContext"]["runAsUser"] == user != 0


def pod(owner, host, folder):
    """The command line of a workload's first pod, set up as the kubelet would, with `folder` as the shared volume."""
    spec = owner["spec"]["template"]["spec"]
    (inside,) = spec["containers"]
    fields = {"metadata.labels['apps.kubernetes.io/pod-index']": "0", "status.podIP": host.address}
    env = {var["name"]: fields[var["valueFrom"]["fieldRef"]["fieldPath"]] for var in inside.get("env", ())}
    (claim,) = manifests("PersistentVolumeClaim")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    source = {"claimName": claim["metadata"]["name"]}
    (volume,) = (volume["name"] for volume in spec["volumes"] if volume.get("persistentVolumeClaim") == source)
    (mount,) = (mount["mountPath"] for mount in inside["volumeMounts"] if mount["name"] == volume)
    words = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in inside["command"]]
    return container(host, folder, env=env).command(*(word.replace(f"{mount}/", f"{folder}/") for word in words))


def probe(owner, address):
    (inside,) = owner["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in inside["ports"]}
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        socket.create_connection((address, ports[inside[kind]["tcpSocket"]["port"]]), 10).close()


def test_the_pods_serve_the_job_and_scale_under_a_running_pool(tmp_path):
    (ps,), (worker,), (job,) = map(manifests, ("StatefulSet", "Deployment", "Job"))
    owners = [ps] * ps["spec"]["replicas"] + [worker] * worker["spec"]["replicas"]
    with hosts(len(owners) + 2) as (client, spare, *others):
        command = [*pod(job, client, tmp_path), "--pool-sizes", "3", "1"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as check,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(check.kill)
            first = stack.enter_context(serving(*map(pod, owners, others, [tmp_path] * len(owners))))
            assert "all 3 tasks" in check.stdout.readline()
            for owner, host in zip(owners, others, strict=True):
                client.call(probe, owner, host.address)
            assert "Waiting for the pool to have 3" in check.stdout.readline()
            stack.enter_context(serving(pod(worker, spare, tmp_path)))
            assert "Waiting for the pool to have 1" in check.stdout.readline()
            for process in first[1:]:
                process.terminate()
            assert ("nothing was lost" in check.stdout.read(), check.wait(60)) == (True, 0)
            assert [(process.wait(60), process.stdout.read()) for process in first[1:]] == [(0, "")] * 2
            # A pod whose node was lost comes back at another address, and keeps its name.
            first[0].kill()
            cut(others[0], others[1])
            backdate(Folder(tmp_path / "cluster").entry(PS).path, 60)
            stack.enter_context(serving([*pod(ps, others[1], tmp_path), "--log-level=error"]))
            assert Folder(tmp_path / "cluster").entry(PS).address == f"{others[1].address}:7000"


def test_the_compose_file_passes_its_schema():
    done = run_python("-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", COMPOSE)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_compose_services_make_a_working_cluster(tmp_path, credentials):
    compose = yaml.safe_load(COMPOSE.read_text())
    with hosts(len(compose["services"])) as made:
        names = dict(zip(compose["services"], made, strict=True))
        publish(tmp_path, names)
        commands = {}
        for name, service in compose["services"].items():
            files = {f"/run/secrets/{secret}": credentials for secret in service["secrets"]}
            for config in service["configs"]:
                files[config["target"]] = COMPOSE.parent / compose["configs"][config["source"]]["file"]
            place = container(names[name], tmp_path, files=files, env=service["environment"])
            commands[name] = place.command(*shlex.split(service["command"]))
        client = commands.pop("client")
        with serving(*commands.values()):
            assert "all 3 tasks" in subprocess.check_output(client, text=True, timeout=60)


def test_systemd_accepts_the_unit(tmp_path):
    if shutil.which("systemd-analyze") is None:
        pytest.skip("systemd-analyze is not installed")
    # It checks that the program exists.
    unit = tmp_path / "farhand-worker@0.service"
    unit.write_text(UNIT.read_text().replace("/opt/farhand/bin", str(BIN)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A misspelled setting is only a warning.
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_systemd_and_kubernetes_wait_longer_than_the_workers_drain():
    drain, patience = (int(re.search(rf"{key}(\d+)", UNIT.read_text())[1]) for key in ("--drain ", "TimeoutStopSec="))
    assert 0 < drain < patience
    for owner in manifests("StatefulSet") + manifests("Deployment"):
        spec = owner["spec"]["template"]["spec"]
        drain = int(re.search(r"--drain=(\d+)", " ".join(spec["containers"][0]["command"]))[1])
        assert 0 < drain < spec["terminationGracePeriodSeconds"]


def test_the_units_command_line_serves_the_task_in_its_name(tmp_path, credentials):
    line = re.search(r"^ExecStart=(.*)", UNIT.read_text(), re.M)[1]
    name = re.search(r"^LoadCredential=(.*?):", UNIT.read_text(), re.M)[1]
    line = line.replace("%j", "ps").replace("%i", "0").replace("${CREDENTIALS_DIRECTORY}", "/run/credentials")
    files = {"/etc/farhand/cluster.toml": DEPLOY / "cluster.toml", f"/run/credentials/{name}": credentials}
    jobs = {"ps": tomllib.loads((DEPLOY / "cluster.toml").read_text())["ps"]}
    with hosts(1) as (host,):
        place = container(host, tmp_path, files=files)
        with serving(place.command(*shlex.split(line))):
            place.call(greet, jobs, credentials)


def greet(jobs, credentials):
    with fh.connect(jobs, credentials=credentials, timeout=20) as ctx:
        assert ctx.is_alive("/job:ps/task:0")
