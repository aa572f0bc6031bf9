"""Real training jobs, through Ray's job API and through Slurm."""

import socket
from contextlib import ExitStack

import pytest
import yaml

from tests.cluster.test_render import HOSTILE
from tests.support import outcome
from tests.support.cluster import quiet_ray, running_cluster
from tests.support.servers import EXAMPLES, run, serving
from tests.support.workers import eventually

pytestmark = pytest.mark.server

SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
NodeName=localhost NodeAddr=127.0.0.1 NodeHostname={host} CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture
def calling(command):
    def bind(file):
        def call(verb, *arguments, expected=0):
            status, out, errors = command("cluster", verb, file, *arguments)
            assert status == expected, out + errors
            return out + errors * bool(expected)

        return call

    return bind


def steps(folder):
    return sum(file.read_text().count("\n") - 1 for file in folder.glob("metrics.jsonl"))


def test_on_ray(calling, cluster_file, own_files, storage, tiny_model, monkeypatch):
    cluster, folder = (
        calling(cluster_file("ray", storage={"path": str(storage)})),
        storage / "runs/job",
    )
    (storage / "model").symlink_to(tiny_model())
    job = ["job.yaml", f"model={storage}/model"]
    with running_cluster(dashboard=True):
        assert "answers at" in cluster("up")
        name = cluster("submit", *job, "train.steps=9999").strip()
        assert eventually(lambda: steps(folder) >= 2 or "FAILED" in cluster("status"), 180)
        assert cluster("status") == f"{name}  RUNNING  {folder}\n", cluster("logs")
        assert "still running" in cluster("submit", *job, expected=2)
        assert cluster("stop") == f"{name}  STOPPED\n"
        [saved] = outcome.saved_steps(folder)
        assert f"Stopped, with step {saved} saved" in cluster("logs", name)

        log = cluster("submit", *job, f"train.steps={saved + 1}", "--follow")
        assert f"Resuming {folder} after step {saved}" in log
        assert (steps(folder), (folder / "model").is_dir()) == (saved + 1, True)
        assert "The job failed" in cluster("submit", *job, "run.seed=1", "-f", expected=1)
        assert "leaves it running" in cluster("down")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
        assert "refused the token" in cluster("status", expected=2)


def test_the_scripts_pass_shellcheck(command, cluster_file, own_files):
    run("shellcheck", EXAMPLES / "install.sh")
    for changes in ({}, {"image": "a.sqsh", "env": {"NOTE": HOSTILE}}):
        for job in ([], ["job.yaml", "model=a/b"]):
            script = command("cluster", "render", cluster_file("slurm", **changes), *job)[1]
            assert script.startswith("#!/usr/bin/env bash\n#SBATCH")
            run("shellcheck", "-", given=script)


@pytest.fixture
def slurm(monkeypatch):
    with ExitStack() as stack:
        folder = stack.enter_context(quiet_ray())
        (folder / "slurm.conf").write_text(
            SLURM.format(folder=folder, host=socket.gethostname().partition(".")[0])
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        # With 127.0.0.1 alone, glibc takes it that there is no IPv4, and resolves nothing.
        run("ip", "address", "replace", "127.0.0.9/8", "dev", "lo")
        stack.enter_context(serving(folder, "slurmctld", "-D"))
        stack.enter_context(serving(folder, "slurmd", "-D", "-N", "localhost"))
        stack.callback(run, "scancel", "--user=root", check=False)
        idle = eventually(lambda: "idle" in run("sinfo", check=False).stdout, 30)
        assert idle, [file.read_text()[-2000:] for file in folder.glob("*.log")]
        yield


def test_on_slurm(slurm, calling, cluster_file, own_files, storage, tiny_model, tmp_path):
    file = cluster_file(
        "slurm",
        storage={"path": str(storage)},
        nodes={"cpus": 2},
        env={"NOTE": HOSTILE},
        download={"files": {"tasks.jsonl": f"file://{tmp_path}/tasks.jsonl"}},
        slurm={},
    )
    cluster, folder, prompt = calling(file), storage / "runs/job", HOSTILE.replace("${", "$${")
    assert "accepts" in cluster("up")
    job = ["job.yaml", f"model={tiny_model()}", f"data={storage}/tasks.jsonl", "train.steps=9999"]
    number = cluster("submit", *job, f"data.system_prompt={prompt}").strip()

    def trained(count):
        assert eventually(lambda: steps(folder) >= count or "No jobs" in cluster("status"), 240)
        assert cluster("status") == f"{number}  RUNNING  localhost  {folder}\n", cluster("logs")

    trained(2)
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["system_prompt"] == prompt
    run("scancel", "--batch", "--signal=USR1", number)  # what Slurm sends before it pre-empts
    assert eventually(lambda: "PENDING" in cluster("status")), cluster("logs")
    [saved] = outcome.saved_steps(folder)
    run("scontrol", "update", f"JobId={number}", "StartTime=now")
    trained(saved + 2)
    assert cluster("stop") == f"{number}  STOPPED\n"
    log = cluster("logs")
    assert f"Resuming {folder} after step {saved}" in log
    assert f"Stopped, with step {outcome.saved_steps(folder)[-1]} saved" in log
    assert outcome.saved_steps(folder)[-1] > saved
    assert not [*tmp_path.glob("hit"), *storage.glob(".burnish/*")]
