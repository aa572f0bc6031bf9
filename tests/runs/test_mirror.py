"""`run.mirror`, in a folder and on a real S3 server."""

import shutil
import sys

import fsspec
import pytest

from burnish import BurnishError, UserError
from burnish.runs.folder import RunFolder
from burnish.runs.mirror import Mirror
from tests.support import outcome, parts, stock


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.server)])
def url(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "mirror")
    request.getfixturevalue("bucket")
    return f"s3://tasks/{tmp_path.name}/"


def storage(url):
    return fsspec.core.url_to_fs(url.rstrip("/"), skip_instance_cache=True)


def listing(url):
    system, root = storage(url)
    return sorted(name.removeprefix(f"{root}/") for name in system.find(root))


def test_a_run_resumes_from_its_mirror_alone(train, url, tmp_path, tasks_file):
    settings = {"data.val": tasks_file, "train.save_every": 1, "train.eval_every": 1}
    settings |= {"train.keep_best": 0, "algorithm": "ppo"}
    whole = train(settings | {"train.steps": 4, "run.dir": tmp_path / "whole"})
    shutil.rmtree(train(settings | {"run.mirror": url}).dir)
    run = train(settings | {"run.mirror": url, "train.steps": 4})
    assert outcome.everything(run.dir) == outcome.everything(whole.dir)
    here = [str(f.relative_to(run.dir)) for f in run.dir.rglob("*") if f.is_file()]
    earlier = [name.replace("model/", "model-step-000002/") for name in here if "model/" in name]
    assert listing(url) == sorted({*here, *earlier, "burnish-owner"} - {".lock", "run_status.json"})


def test_a_run_resumes_from_a_mirror_that_is_ahead(train, url, tmp_path):
    train({"run.mirror": url})
    ahead = train({"run.mirror": url, "train.steps": 4, "run.dir": tmp_path / "elsewhere"})
    assert train({"run.mirror": url, "train.steps": 4}).metrics == ahead.metrics


def test_a_later_start_takes_the_mirror_over(train, url, tmp_path, monkeypatch, capfd):
    settings, push, later = {"run.mirror": url, "train.save_every": 1}, Mirror.push, []

    def push_after_another_start(mirror, step, *others):
        if step == 2 and not later:
            Mirror(url, tmp_path / "run").prepare_for_resume(1, finished=False)
            later.extend(listing(url))
        push(mirror, step, *others)

    monkeypatch.setattr(Mirror, "push", push_after_another_start)
    with pytest.raises(BurnishError, match="a command that started later has taken it over"):
        train(settings)
    assert "Step 2 is saved only in" in capfd.readouterr().err
    assert listing(url) == later
    train(settings)
    assert "model/config.json" in listing(url)


def test_a_restart_of_the_learner_does_not_take_the_mirror_back(train, url, tmp_path, monkeypatch):
    folders = []
    monkeypatch.setattr(RunFolder, "export", lambda folder, _: folders.append(folder))
    train({"run.mirror": url, "train.steps": 1})
    restarted = folders[0].reopen()
    Mirror(url, tmp_path / "run").prepare_for_resume(1, finished=False)
    with pytest.raises(UserError, match="a command that started later has taken it over"):
        restarted.reopen()


def test_a_mirror_holds_the_loaded_model_and_the_adapter_of_a_run(train, url, tiny_model, tmp_path):
    model = {"name": stock.load(tiny_model()), "lora": {"rank": 2}}
    parent = train({"train.steps": 1, "run.dir": tmp_path / "old/parent"}, model=model)

    def continued(folder, steps, mirror=url):
        settings = {"run.dir": tmp_path / folder, "train.steps": steps, "run.mirror": mirror}
        return train(settings, model=parent.dir / "checkpoints/step-000001")

    expected = stock.weights(continued("old/whole", 2, mirror=None).model_dir)
    continued("old/child", 1)
    shutil.rmtree(tmp_path / "old")
    assert stock.weights(continued("new/child", 2).model_dir).equal(expected)


def test_an_incomplete_upload_does_not_count(train, url, capfd):
    shutil.rmtree(train({"run.mirror": url, "train.save_every": 1}).dir)
    system, root = storage(url)
    system.rm_file(f"{root}/checkpoints/step-000002/checkpoint.json")
    assert len(train({"run.mirror": url, "train.steps": 3}).metrics) == 4
    assert "after step 1" in capfd.readouterr().err
    assert {name.split("/")[1] for name in listing(url) if "checkpoints" in name} == {
        "step-000001",
        "step-000003",
    }


def test_another_runs_mirror_is_left_alone(train, url, tmp_path):
    train({"run.mirror": url})
    before = listing(url)
    with pytest.raises(UserError, match="`train.lr` was 0.001"):
        train({"run.mirror": url, "run.dir": tmp_path / "second", "train.lr": 0.5})
    rows = parts.write_jsonl(tmp_path / "other.jsonl", [{"question": "a?", "answer": 1}])
    other = {"data": rows, "run.dir": tmp_path / "third", "train.steps": 3}
    train(other)
    with pytest.raises(UserError, match="holds a run of other data or weights"):
        train(other | {"run.mirror": url})
    assert listing(url) == before


def test_a_place_that_holds_something_else_is_refused(train, url):
    system, root = storage(url)
    system.makedirs(f"{root}/model", exist_ok=True)
    system.pipe_file(f"{root}/model/config.json", b"{}")
    with pytest.raises(UserError, match="is not a Burnish run, and holds model/config.json"):
        train({"run.mirror": url})


def flip_bit(url, name, tmp_path):
    system, root = storage(url)
    system.get_file(f"{root}/{name}", str(tmp_path / "flipped"))
    outcome.flip_bit(tmp_path / "flipped")
    system.put_file(str(tmp_path / "flipped"), f"{root}/{name}")
    return (tmp_path / "flipped").read_bytes()


def test_the_folder_and_the_mirror_repair_each_other(train, url, tmp_path, capfd):
    settings = {"run.mirror": url, "train.save_every": 1}
    name, (system, root) = "checkpoints/step-000002/model.safetensors", storage(url)
    folder = train(settings).dir
    expected, metrics = outcome.everything(folder), (folder / "metrics.jsonl").read_bytes()
    outcome.flip_bit(folder / name)
    assert outcome.everything(train(settings).dir) == expected
    assert (folder / "metrics.jsonl").read_bytes() == metrics  # no step was done again
    assert (folder / "damaged/step-000002" / name).is_file()

    shutil.rmtree(folder)
    damaged = flip_bit(url, name, tmp_path)
    assert outcome.everything(train(settings).dir) == expected
    assert "falls back to step 1" in capfd.readouterr().err
    assert system.cat_file(f"{root}/{name}") == (folder / name).read_bytes()
    assert system.cat_file(f"{root}/damaged/step-000002/{name}") == damaged


def test_a_mirror_renames_a_stale_model_and_keeps_a_users_files(train, url, monkeypatch):
    settings, (system, root) = {"run.mirror": url, "train.keep_last": 1}, storage(url)
    folder = train(settings | {"train.steps": 1}).dir
    trained = (folder / "model/model.safetensors").read_bytes()
    for name in ("model/notes", "checkpoints/step-000001/notes"):
        system.pipe_file(f"{root}/{name}", b"mine")
    shutil.rmtree(folder)
    monkeypatch.setattr(
        "burnish.runs.folder.RunFolder.export", lambda run, _: sys.exit(run.finish_save())
    )
    with pytest.raises(SystemExit):
        train(settings)
    assert [name for name in listing(url) if name.startswith("model/")] == []
    assert system.cat_file(f"{root}/model-step-000001/model.safetensors") == trained
    assert "model-step-000001/notes" in listing(url)
    assert [name for name in listing(url) if "s/step-000001/" in name] == [
        "checkpoints/step-000001/notes"
    ]


def test_a_mirror_with_only_a_model_or_with_a_foreign_run_json_is_refused(train, url):
    shutil.rmtree(train({"run.mirror": url, "train.steps": 1}).dir)
    system, root = storage(url)
    system.rm([f"{root}/checkpoints", f"{root}/rollouts"], recursive=True)
    before = listing(url)
    with pytest.raises(UserError, match="`run.mirror`: .* a trained model but no checkpoints"):
        train({"run.mirror": url})
    system.pipe_file(f"{root}/run.json", b"{}")
    with pytest.raises(UserError, match="run.json is damaged, or is not Burnish's"):
        train({"run.mirror": url})
    assert (listing(url), system.cat_file(f"{root}/run.json")) == (before, b"{}")


def test_a_mirror_outage_does_not_stop_the_run(train, tmp_path, monkeypatch, capfd):
    put, url = Mirror._upload, str(tmp_path / "mirror")

    def failing(mirror, name):
        if any(f"{step}/" in name for step in down):
            raise OSError("no route")
        put(mirror, name)

    monkeypatch.setattr(Mirror, "_upload", failing)
    down = ["step-000001", "step-000003"]
    settings = {"run.mirror": url, "train.save_every": 1, "train.steps": 3}
    with pytest.raises(BurnishError, match="cannot write to .*: no route"):
        train(settings)
    assert "Step 1 is saved only in" in capfd.readouterr().err
    assert (tmp_path / "run/model").exists()
    down = []
    train(settings)
    assert {"rollouts/step-000001.parquet", "checkpoints/step-000003/checkpoint.json"} < {
        *listing(url)
    }


@pytest.mark.server
@pytest.mark.usefixtures("forked", "bucket")
def test_shards_resume_from_s3_in_one_process(train, tmp_path):
    whole = train({"train.steps": 3, "run.dir": tmp_path / "whole"})
    shutil.rmtree(train({"run.mirror": "s3://tasks/sharded"}, parallel=2).dir)
    run = train({"run.mirror": "s3://tasks/sharded", "train.steps": 3})
    assert stock.distance(stock.weights(run.model_dir), stock.weights(whole.model_dir)) < 1e-5


@pytest.mark.server
def test_a_wrong_s3_key_is_reported_before_training(train, bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="`run.mirror`: cannot use s3://tasks/locked"):
        train({"run.mirror": "s3://tasks/locked"})
    assert not (tmp_path / "run/rollouts").exists()
