"""Tests cluster files, rendered manifests and scripts, and job bundles, without a cluster."""

import base64
import json
import subprocess
import sys

import pytest
import yaml

from burnish.tools.cli.main import parse_config
from burnish.tools.cluster import fetch, slurm
from burnish.tools.cluster.file import load_cluster
from burnish.tools.cluster.job import CONFIG_FILE, make_job
from tests.support.servers import EXAMPLES

HOSTILE = "a'b\"c $(touch hit) `touch hit` ${HOME}\n- x: y #; touch hit"


@pytest.fixture
def render(command):
    def call(*arguments):
        status, out, errors = command("cluster", "render", *arguments)
        assert status == 0, errors
        return {item["kind"]: item for item in yaml.safe_load_all(out)}

    return call


def worker_of(ray):
    return ray["workerGroupSpecs"][0]["template"]["spec"]


def test_eks(render, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_this_shell_only")
    found = render(EXAMPLES / "clusters/eks.yaml")
    assert list(found) == ["ServiceAccount", "Job", "RayCluster", "Service", "PodMonitor"]
    assert "hf_of_this" not in json.dumps(found)
    ray = found["RayCluster"]["spec"]
    [container], volumes = worker_of(ray)["containers"], worker_of(ray)["volumes"]
    assert ray["workerGroupSpecs"][0]["replicas"] == 4
    limits = container["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["vpc.amazonaws.com/efa"]) == (8, 16)
    env = {
        x["name"]: x.get("value") or x["valueFrom"]["secretKeyRef"]["name"]
        for x in container["env"]
    }
    assert [env[x] for x in ("FI_PROVIDER", "HF_TOKEN", "RAY_AUTH_TOKEN", "HF_HOME")] == [
        "efa",
        "hf-token",
        "burnish-token",
        "/fsx/huggingface",
    ]
    assert [x["mountPath"] for x in container["volumeMounts"]] == ["/fsx", "/dev/shm"]
    assert volumes[0]["persistentVolumeClaim"] == {"claimName": "fsx-claim"}
    assert volumes[1]["emptyDir"]["medium"] == "Memory"
    assert "gpu" not in str(ray["headGroupSpec"]["template"]["spec"]["containers"][0]["resources"])


def test_amd_and_a_role(render, cluster_file):
    found = render(cluster_file("amd", kubernetes={"role_arn": "arn:aws:iam::0:role/r"}))
    [container] = worker_of(found["RayCluster"]["spec"])["containers"]
    assert set(container["resources"]["limits"]) == {"cpu", "memory", "amd.com/gpu"}
    assert list(found["ServiceAccount"]["metadata"]["annotations"].values()) == [
        "arn:aws:iam::0:role/r"
    ]


def test_shell_and_yaml_syntax_in_values_is_escaped_in_a_ray_job(render, cluster_file, own_files):
    prompt = f"data.system_prompt={HOSTILE.replace('${', '$${')}"
    found = render(cluster_file("eks", env={"NOTE": HOSTILE}), "job.yaml", "model=a/b", prompt)
    assert "RayCluster" not in found
    job = found["RayJob"]["spec"]
    assert job["entrypoint"] == "cd /burnish-job && exec burnish train burnish-job.yaml"
    assert int(yaml.safe_load(job["runtimeEnvYAML"])["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) > 3
    env = worker_of(job["rayClusterSpec"])["containers"][0]["env"]
    assert {"name": "NOTE", "value": HOSTILE.replace("$", "$$")} in env
    items = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["volumes"][-1]["configMap"][
        "items"
    ]
    files = {x["path"]: base64.b64decode(found["ConfigMap"]["binaryData"][x["key"]]) for x in items}
    assert {"reward.py", "helpers/scale.py", "tasks.jsonl"} < files.keys()
    config = yaml.safe_load(files[CONFIG_FILE])
    assert config["data"]["system_prompt"] == HOSTILE.replace("${", "$${")
    assert (config["run"]["dir"], config["run"]["device"]) == ("/fsx/runs/job", "cuda")
    assert (config["placement"]["ray"], config["placement"]["cpus"]) == ("auto", 22)


def test_secret_variables_are_left_unexpanded(command, own_files, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "short")
    monkeypatch.setenv("WORD", "here")
    given = ["job.yaml", "model=a/b", "data.system_prompt=${JUDGE_KEY} ${ONLY_THERE} ${WORD}"]
    config = yaml.safe_load(command("cluster", "render", EXAMPLES / "clusters/ray.yaml", *given)[1])
    assert config["data"]["system_prompt"] == "${JUDGE_KEY} ${ONLY_THERE} here"


def test_a_job_runs_from_its_own_files_alone(
    own_files, tmp_path, tmp_path_factory, command, monkeypatch
):
    far = tmp_path_factory.mktemp("far")
    (far / "other.py").write_text("import near\ndef one(response): return near.ONE")
    (far / "near.py").write_text("ONE = 1")
    (far / "schema.json").write_text("{}")
    (far / "a1.jsonl").write_text('{"prompt": "p", "response": "{}"}\n')
    (tmp_path / "secret.txt").write_text("not named")
    rewards = f"reward=[{far}/other.py:one, {{name: json_schema, schema: {far}/schema.json}}]"
    config = parse_config(["job.yaml", "model=a/b", rewards, f"data={far}/a*.jsonl"])
    files = make_job(load_cluster(EXAMPLES / "clusters/ray.yaml"), config).files
    assert sorted(name.rpartition("/")[2] for name in files) == [
        "a1.jsonl",
        CONFIG_FILE,
        "near.py",
        "other.py",
        "schema.json",
    ]
    far.rename(far.with_name("gone"))
    monkeypatch.chdir(there := tmp_path_factory.mktemp("there"))
    for name, contents in files.items():
        (there / name).parent.mkdir(parents=True, exist_ok=True)
        (there / name).write_bytes(contents)
    assert (
        json.loads(command("grade", CONFIG_FILE, "grading.workers=0", "--jsonl")[1])["reward"] == 2
    )


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize(
    ("location", "packed"),
    [
        ("shards/", "shards/train/a.parquet shards/test/b.parquet"),
        ("shards/?split=train", "shards/train/a.parquet shards/test/b.parquet"),
        ("saved?split=test", "saved/dataset_dict.json saved/test/data.arrow"),
        ("tasks.zip?split=train", "tasks.zip"),
        ("tasks.xlsx?sheet=Easy", "tasks.xlsx"),
    ],
)
def test_each_form_of_data_goes_with_the_job(tmp_path, monkeypatch, location, packed, absolute):
    monkeypatch.chdir(tmp_path)
    for name in (*packed.split(), "shards/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    config = parse_config(["model=a/b", f"data={f'{tmp_path}/' * absolute}{location}"])
    files = make_job(load_cluster(EXAMPLES / "clusters/ray.yaml"), config).files
    in_job = yaml.safe_load(files.pop(CONFIG_FILE))["data"]["train"]
    root = in_job.removesuffix(location.replace("/", ""))
    assert root.startswith("outside/") if absolute else not root
    assert files == {root + name: name.encode() for name in packed.split()}


@pytest.mark.parametrize(
    "key", ["callbacks", "callbacks.on_save", "task_sampler", "train.optimizer", "train.schedule"]
)
def test_a_hook_goes_with_the_job(own_files, tmp_path_factory, key):
    (far := tmp_path_factory.mktemp("far") / "hook.py").write_text("def f(): ...")
    config = parse_config(["job.yaml", "model=a/b", f"{key}={far}:f"])
    files = make_job(load_cluster(EXAMPLES / "clusters/ray.yaml"), config).files
    (packed,) = [name for name in files if name.endswith("hook.py")]
    assert f" {packed}:f" in files[CONFIG_FILE].decode()


def test_a_local_chat_template_goes_with_the_job(own_files, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    cluster = load_cluster(EXAMPLES / "clusters/ray.yaml")

    def bundle(template):
        config = parse_config(["job.yaml", "model=a/b", f"model.chat_template={template}"])
        files = make_job(cluster, config).files
        return files, yaml.safe_load(files[CONFIG_FILE])["model"]["chat_template"]

    for given in ("chat.jinja", tmp_path / "chat.jinja"):
        files, name = bundle(given)
        assert files[name] == b"{{ messages }}"
    for unchanged in ("another/model", f"{cluster.storage.path}/chat.jinja", "a{{ b }}" * 50):
        assert bundle(unchanged)[1] == unchanged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.dir=/tmp/run", "must be within /fsx"),
        ("run.dir=../run", "must be within /fsx"),
        ("model=helpers", "is a folder on this machine"),
        ("reward=missing.py:f", "There is no file at"),
        ("parallel.data=32 placement.samplers=1", "needs 33 GPUs, and the cluster has 32"),
        ("data=missing.jsonl", "There is no file at"),
        ("data=missing.xlsx?sheet=Easy", "There is no file at"),
        ("data=missing.zip", "There is no file at"),
        ("data=missing/", "There is no file at"),
        ("data=missing", "There is no file at"),
        ("data=helpers/missing", "There is no file at"),
        ("data=helpers", "is a folder with no Parquet files"),
        ("model.chat_template=missing.jinja", "There is no file at"),
        ("model.chat_template=helpers", "`model.chat_template` is a folder on this machine"),
        ("train.stepz=1", "Did you mean `train.steps`"),
    ],
)
def test_an_invalid_job_is_refused(command, own_files, arguments, message):
    file = EXAMPLES / "clusters/eks.yaml"
    status, _, errors = command(
        "cluster", "render", file, "job.yaml", "model=a/b", *arguments.split()
    )
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("example", "changes", "message"),
    [
        ("eks", {"format": 2}, "for a newer Burnish"),
        ("eks", {"env": {"V": 1.1}}, "`env.V` should be in quotes"),
        ("eks", {"nodez": 1}, "`nodez` is not a key"),
        ("eks", {"nodes": {"cpus": 2}}, "needs `nodes.memory`"),
        ("eks", {"name": "My Cluster"}, "`name` should be"),
        ("eks", {"slurm": {}}, "`slurm` would do nothing with `kind: kubernetes`"),
        ("eks", {"download": {"files": {"../x": "s3://b/x"}}}, "within `storage.path`"),
        ("slurm", {"env": {"A;B": "1"}}, "name of an environment variable"),
        ("slurm", {"storage": {"path": "/a b"}}, "`storage.path` should be an absolute path"),
        ("slurm", {"slurm": {"options": {"partition": "a\ntouch hit"}}}, "one word"),
        ("slurm", {"slurm": {"options": {"time": "00:15:00"}}}, "under half of"),
        ("slurm", {"slurm": {"options": {"output": "x"}}}, "which Burnish sets"),
    ],
    ids=str,
)
def test_an_invalid_cluster_file_is_refused(command, cluster_file, example, changes, message):
    status, _, errors = command("cluster", "render", cluster_file(example, **changes))
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "env -u ROCR_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES"),
        ({"image": "/i/b.sqsh"}, '/tmp:/tmp,$PWD:$PWD" "--container-workdir=$PWD"'),
        (
            {
                "image": "$x.sif",
                "slurm": {"runtime": "apptainer"},
                "nodes": {"gpus": 2, "vendor": "amd"},
            },
            "apptainer exec --rocm --bind=/shared/burnish '$x.sif' env -u CUDA_VISIBLE_DEVICES -u "
            "GPU_DEVICE_ORDINAL HIP_VISIBLE_DEVICES=0,1",
        ),
    ],
    ids=["bare", "pyxis", "apptainer"],
)
def test_slurm_container_arguments(command, cluster_file, changes, words):
    assert words in command("cluster", "render", cluster_file("slurm", **changes))[1]


def test_slurm_output_that_is_not_a_job_is_skipped(command, cluster_file, monkeypatch):
    queue = "CLUSTER: main\n7|RUNNING|node1|/runs/a\n\n"
    monkeypatch.setattr(slurm, "run_program", lambda *_: queue)
    assert command("cluster", "status", cluster_file("slurm"))[1] == "7  RUNNING  node1  /runs/a\n"


def test_following_a_job_does_not_read_the_cluster_file_again(
    command, cluster_file, own_files, monkeypatch
):
    file = cluster_file("slurm")
    monkeypatch.setattr(slurm.SlurmCluster, "submit", lambda *_: file.unlink() or "7")
    monkeypatch.setattr(slurm.SlurmCluster, "logs", lambda _, name, follow: [f"log of {name}"])
    status, out, _ = command("cluster", "submit", file, "job.yaml", "model=a/b", "--follow")
    assert (status, out) == (0, "7\nlog of 7")


def test_downloads_happen_once(cluster_file, tmp_path, tasks_file):
    download = {"files": {"data/a.jsonl": f"file://{tasks_file}"}}
    cluster = load_cluster(
        cluster_file("slurm", storage={"path": str(tmp_path)}, download=download)
    )
    original = tasks_file.read_bytes()
    for _ in range(2):
        subprocess.run([sys.executable, *fetch.download_command(cluster)[1:]], check=True)
        tasks_file.write_text("changed")
    assert (tmp_path / "data/a.jsonl").read_bytes() == original
