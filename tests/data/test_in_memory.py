"""A Dataset, a DataFrame or a list of dicts as the data of `burnish.train`."""

import datetime
import json
from functools import reduce

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import burnish
from burnish import UserError
from burnish.data.in_memory import register_tables
from burnish.data.readers import limits
from burnish.data.splits import fingerprint, read_splits
from tests.support import parts
from tests.support.tasks import load, splits

ROWS = [
    {"prompt": [{"role": "user", "content": f"{n} + 1?"}], "answer": str(n + 1), "level": n or None}
    for n in range(4)
]
FORMS = {
    "list": list,
    "frame": lambda rows: pd.DataFrame(rows).astype({"level": "Int64"}),
    "frame of arrays": lambda rows: pd.DataFrame(
        [row | {"prompt": np.array(row["prompt"])} for row in rows], dtype=object
    ),
    "indexed frame": lambda rows: pd.DataFrame(rows, dtype=object).set_index("answer"),
    "dataset": datasets.Dataset.from_list,
    "selection": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([3, 2, 1, 0]),
    "torch format": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "transform": lambda rows: datasets.Dataset.from_dict({"n": range(4)}).with_transform(
        lambda batch: {name: [rows[n][name] for n in batch["n"]] for name in rows[0]}
    ),
    "splits": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_fingerprint_of_the_same_rows_in_a_file(tmp_path, form):
    expected = fingerprint(splits(parts.write_jsonl(tmp_path / "a.jsonl", ROWS)).train)
    with register_tables({"memory:train": FORMS[form](ROWS)}):
        assert fingerprint(splits("memory:train").train) == expected


def test_a_frames_values_keep_their_own_types():
    frame = pd.DataFrame({"question": ["a", "b"], "answer": [7, "007"]}, index=[5, 3])
    frame["share"] = np.array([0.1, np.nan], np.float32)
    frame["day"] = [datetime.datetime(2024, 2, 1), None]
    with register_tables({"memory:train": frame}):
        rows = [list(task.columns.values()) for task in load("memory:train")]
    assert rows == [["a", 7, 0.1, "2024-02-01 00:00:00"], ["b", "007", None, None]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"prompt": "a"}, "b"], "row 2: not an object"),
        ([{"prompt": "a", "check": len}], "row 1: cannot read a value of type"),
        ([{"prompt": "a" * 1001}], "row 1: the row is over the limit"),
        ([{"prompt": "a", "b": reduce(lambda x, _: [x], range(70), [])}], "nested over 64"),
        ([{"prompt": "\ud83d"}], "a character is not valid"),
        (pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), "two columns are called"),
        (pd.DataFrame({"prompt": []}), "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_refused(monkeypatch, data, message):
    monkeypatch.setattr(limits, "MAX_ROW_SIZE", 1000)
    with register_tables({"memory:train": data}), pytest.raises(UserError, match=message):
        load("memory:train")


@pytest.fixture
def sources_of(monkeypatch):
    """Call `burnish.train` without training. Gives each source's path and its count of rows."""

    def call(**settings):
        found = []

        def start(config, given):
            for sources in read_splits(config.data, needs_prompts=False):
                found.extend((source.config.path, len(source)) for source in sources)

        monkeypatch.setattr("burnish.launch.start.start", start)
        monkeypatch.setattr("burnish.api.Run", str)
        burnish.train(model="m", **settings)
        return found

    return call


def test_data_is_found_wherever_a_location_may_be(sources_of, tasks_file):
    frame, file = pd.DataFrame(ROWS[:2]), str(tasks_file)
    both = [("memory:train", 4), ("memory:val", 2)]
    assert sources_of(data=ROWS) == sources_of(data=FORMS["splits"](ROWS)) == both[:1]
    assert sources_of(data=frame, env=burnish.Env) == [("memory:train", 2)]
    assert sources_of(data={"train": ROWS, "val": frame}) == both
    assert sources_of(**{"data.train": {"path": ROWS}, "data.val": frame}) == both
    assert sources_of(data=[{"path": ROWS, "weight": 2}, file, frame]) == [
        ("memory:train", 4),
        (file, 10),
        ("memory:train-2", 2),
    ]


def test_rows_are_told_from_sources(sources_of, tasks_file):
    assert sources_of(data=[{"path": tasks_file, "name": "a"}]) == [(str(tasks_file), 10)]
    assert sources_of(data=[{"path": "a.py", "prompt": "Fix it."}]) == [("memory:train", 1)]
    with pytest.raises(UserError, match="cannot have the entry `wieght`"):
        sources_of(data=[{"path": tasks_file, "wieght": 2}])
    many = [{"prompt": "a" * 100_000}] * 6  # This is more than a config may hold.
    assert sources_of(data=many) == [("memory:train", 6)]


def test_a_stream_or_a_slice_of_a_dataset_is_refused(sources_of):
    dataset = datasets.Dataset.from_list(ROWS)
    with pytest.raises(UserError, match="`data.train` is an IterableDataset"):
        sources_of(data=dataset.to_iterable_dataset())
    for data in (dataset[:2], {"train": dataset[:2]}):
        with pytest.raises(UserError, match="is a dict of lists.*DataFrame"):
            sources_of(data=data)


def test_a_run_resumes_only_with_the_same_rows(train, command, tasks_file):
    rows = list(map(json.loads, tasks_file.read_text().splitlines()))
    run = train({"train.steps": 1}, data=rows)
    with pytest.raises(UserError, match="the contents of `data.train` have changed"):
        train(data=rows[1:])
    assert len(train(data=pd.DataFrame(rows)).metrics) == 3
    status, _, error = command("eval", run.dir)
    assert status
    assert "give data.train=FILE" in " ".join(error.split())
    assert command("eval", run.dir, f"data.train={tasks_file}")[0] == 0


def test_a_loaded_model_is_refused_under_its_key_too():
    with pytest.raises(UserError, match="`model.name` is an object of type `Linear`"):
        burnish.train(model={"name": torch.nn.Linear(1, 1)})
