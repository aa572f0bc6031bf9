"""What a run folder holds, read with none of our code."""

import json

import pyarrow.parquet as pq


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def metrics(folder):
    """Without the times, which no two runs share."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines]


def everything(folder):
    """All that must be the same however often a run was stopped."""
    last = max(folder.glob("checkpoints/step-*"))
    return {
        "metrics": metrics(folder),
        "weights": (folder / "model/model.safetensors").read_bytes(),
        "state": {
            str(f.relative_to(last)): f.read_bytes()
            for f in (*last.rglob("*.safetensors"), last / "loop.json")
        },
        "tables": {
            str(f.relative_to(folder)): pq.read_table(f).to_pylist()
            for f in folder.glob("*/*.parquet")
        },
        "litter": [path.name for path in folder.rglob(".*") if path.name != ".lock"],
    }


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
