"""Reading each file format, and the errors for damaged or ambiguous files."""

import csv
import gzip
import io
import json
import sys
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish import UserError
from burnish.config.load import config_tree, load_config
from burnish.data.readers import json_rows, opening
from burnish.data.readers.limits import MAX_ROW_SIZE
from burnish.data.splits import fingerprint
from burnish.runs.identity import find_forbidden_changes
from tests.support import parts
from tests.support.tasks import load, pairs, splits

TASKS = [('caf\u00e9; "1, 2"\n\u20ac?', "2.50"), ("2+2?", "004"), ("none?", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in TASKS]


def table(rows=ROWS, **csv_options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **csv_options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows=ROWS, **options):
    return "".join(json.dumps(row, **{"ensure_ascii": False} | options) + "\n" for row in rows)


SAVED = {
    "plain.jsonl": lines(),
    "escaped.ndjson": lines(ensure_ascii=True).rstrip(),
    "blank.jsonl": "\n \n" + lines().replace("}\n", "}\n\t\n"),
    "cased.jsonl": lines().replace('"question"', '" Question"', 1).replace("answer", "ANSWER", 2),
    "pretty.jsonl": lines(indent=2),
    "commas.jsonl": lines().replace("}\n", "},\n"),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "lines.json": lines(),
    "array.JSON": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "tags": ["a"]}),
    "wrapped-pretty.json": json.dumps({"rows": ROWS}, indent=2),
    "instructed.json": json.dumps({"instruction": "Be brief.", "tasks": ROWS}),
    "instructed-pretty.json": json.dumps({"data": ROWS, "instruction": "Be brief."}, indent=2),
    "plain.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t"),
    **{
        f"pandas-{orient}.json": pd.DataFrame(ROWS).to_json(orient=orient, force_ascii=False)
        for orient in ("columns", "index", "split", "table")
    },
    "pandas-pretty.json": pd.DataFrame(ROWS, index=list("cab")).to_json(indent=2),
    "cased.csv": table().replace("question,answer", "Question , ANSWER "),
    "blank.csv": "\n" + table().replace("\n2+2", "\n\n,\n2+2") + ",,\n",
    "titled.csv": "Problem\nExported 1 May, by us\n,\n" + table(),
    "titled-semicolons.csv": "Sums, part 1;\n" + table(delimiter=";"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "trailing.csv": table([row | {"": ""} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            content = SAVED[name].replace("\n", newline).encode(encoding)
            (tmp_path / name).write_bytes(content)
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
            assert pairs(tmp_path / name) == pairs(tmp_path / f"{name}.gz") == TASKS


def test_a_spreadsheets_decimal_commas_and_totals_are_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question;answer\na;1\nb;12,5\nTotal;13,5\n")
    assert pairs(tmp_path / "a.csv")[1] == ("b", "12,5")
    assert "line 3: the answer 12,5 stays as typed" in caplog.text
    assert "line 4 is a row of totals" in caplog.text


def test_a_repeated_header_is_skipped_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question,answer\na,1\nquestion,answer\nb,2\n")
    assert pairs(tmp_path / "a.csv") == [("a", "1"), ("b", "2")]
    assert "line 3 repeats the header" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "\u0441\u043a\u043e\u043b\u044c\u043a\u043e"),
        ("cp1250", "Ile jab\u0142ek zosta\u0142o?"),
        ("cp1254", "Ka\u00e7 elmas\u0131 kald\u0131?"),
        ("gbk", "\u8fd8\u5269\u51e0\u4e2a\u82f9\u679c"),
    ],
)
def test_another_encoding_is_asked_for_not_guessed(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_bytes(f"question\n{text}".encode(encoding))
    with pytest.raises(UserError, match="line 2: not valid UTF-8.*`data.encoding"):
        load(tmp_path / "a.csv")
    assert pairs(tmp_path / "a.csv", encoding=encoding)[-1] == (text, None)


@pytest.mark.parametrize(
    "prompt", ["<meta charset='windows-1252'> caf\u00e9", "\x1b\x01\x02 \u00bd", "\u00c3\u00a9"]
)
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, monkeypatch, prompt):
    text = "question" + "\n" * 60 + f"{prompt}\n" * 3
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    for size in range(64, 130):  # The sample may end within a character, or before the first.
        monkeypatch.setattr(opening, "_SAMPLE_BYTES", size)
        assert pairs(tmp_path / "a.csv") == [(prompt, None)] * 3


@pytest.mark.parametrize(
    "text", ["\u00a35 or \u00a312?", "Chlo\u00eb and Zo\u00eb", "195\u00b0 1\u00bd"]
)
def test_symbols_and_rare_letters_do_not_get_windows_1252_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(f"question\n{text}", encoding="cp1252")
    assert pairs(tmp_path / "a.csv") == [(text, None)]


def test_a_stray_byte_is_refused_and_garbles_nothing(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        b"question\ncaf\xe9\n" + "5 \u00d7 3 caf\u00e9\n".encode() * 200
    )
    with pytest.raises(UserError, match="line 2: not valid UTF-8.*`data.encoding"):
        load(tmp_path / "a.csv")
    french = "question\nH\u00e9l\u00e8ne a d\u00e9j\u00e0 mang\u00e9 apr\u00e8s l'\u00e9cole\n"
    (tmp_path / "a.csv").write_bytes(french.encode("cp1252") + "caf\u00e9".encode())
    with pytest.raises(UserError, match="line 3 is UTF-8, but the rest is not.*`data.encoding"):
        load(tmp_path / "a.csv")


def test_windows_1252_is_read_with_a_warning_even_if_few_rows_show_it(tmp_path, caplog):
    text = "question\n" + f"{'What is 12 + 7? ' * 60}\n" * 600 + "caf\u00e9"
    (tmp_path / "a.csv").write_text(text, encoding="cp1252")
    assert load(tmp_path / "a.csv")[-1].prompt == "caf\u00e9"
    assert "read as Windows-1252. See `data.encoding`" in caplog.text


def test_a_first_accent_after_the_sample_is_refused_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_SAMPLE_BYTES", 1000)
    text = "question\n" + "How many apples are left?\n" * 100 + "caf\u00e9"
    (tmp_path / "a.csv").write_text(text, encoding="cp1252")
    with pytest.raises(UserError, match="line 102: not valid UTF-8.*`data.encoding=cp1252`"):
        load(tmp_path / "a.csv")
    assert load(tmp_path / "a.csv", encoding="cp1252")[-1].prompt == "caf\u00e9"


def test_the_encoding_may_be_named_when_a_run_resumes():
    for before, after in (
        ({"data": "a.csv"}, {"data": "a.csv", "data.encoding": "cp1252"}),
        ({"data": ["a.csv"]}, {"data": [{"path": "a.csv", "encoding": "cp1252"}]}),
    ):
        stored = config_tree(load_config(None, before))
        assert not find_forbidden_changes(stored, load_config(None, after))


def test_answers_stay_as_typed_whatever_the_other_rows_hold(tmp_path):
    typed = ["2.50", "7", "1e3", "0.12345678901234567890123", "123456789012345678901234567890"]
    text = "".join(f'{{"prompt": "p", "answer": {x}}}\n' for x in [*typed, '"07"', "NaN", "null"])
    (tmp_path / "a.jsonl").write_text(text)
    answers = [task.answer for task in load(tmp_path / "a.jsonl")]
    assert [*map(str, answers[:6]), *answers[6:]] == [*typed, "07", None, None]
    assert answers[:2] == [2.5, 7]


def test_parquet_reads_the_same_as_jsonl(tmp_path):
    rows = [
        {"question": "a \u2028 b", "answer": 0.1, "info": {"tags": ["x"], "more": {"n": 1}}},
        {"question": "\U0001f642", "answer": None, "info": None},
        {"question": "c", "answer": 2.0, "info": {"tags": None, "more": None}},
    ] * 500
    found = pa.Table.from_pylist(rows)
    found = found.set_column(1, "answer", found["answer"].cast(pa.float32()))
    pq.write_table(found, tmp_path / "a.parquet", row_group_size=700)
    jsonl = parts.write_jsonl(tmp_path / "a.jsonl", rows)
    tasks = load(tmp_path / "a.parquet")
    assert [task.columns for task in tasks] == rows
    assert tasks[-1].origin.endswith("a.parquet, row 1500")
    backwards = parts.write_jsonl(tmp_path / "b.jsonl", rows[::-1])
    prints = [fingerprint(splits(f).train) for f in (tmp_path / "a.parquet", jsonl, backwards)]
    assert prints[0] == prints[1] != prints[2]


def test_a_glob_reads_its_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/part[1].csv").write_text(table(ROWS[1:]).replace("question", "Question"))
    (tmp_path / "a.jsonl").write_text(lines(ROWS[:1]), encoding="utf-8")
    assert pairs(tmp_path / "**/*.*") == TASKS
    assert load(tmp_path / "**/*.*")[2].origin == f"{tmp_path}/b/part[1].csv, line 3"
    assert pairs(tmp_path / "b/part[1].csv") == TASKS[1:]
    assert pairs(f"file://{tmp_path}/*.jsonl") == TASKS[:1]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_parquet_folder_keeps_its_partition_columns(tmp_path, scheme):
    frame = pd.DataFrame({"question": ["a", "b", "c"], "answer": ["007", "1/2", None]})
    frame.to_parquet(tmp_path / "sums", partition_cols=["answer"])
    (tmp_path / "sums/_SUCCESS").touch()
    (tmp_path / "sums/.part.parquet").touch()
    assert pairs(f"{scheme}{tmp_path}/sums/") == [("a", "007"), ("b", "1/2"), ("c", None)]


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_zip_reads_its_data_files_in_order(tmp_path):
    members = {
        "sums/c.parquet/": "",
        "sums/c.parquet/0.parquet": pd.DataFrame(ROWS[2:]).to_parquet(),
        "sums/b.csv.gz": gzip.compress(table(ROWS[1:2]).encode("utf-16")),
        "sums/a.jsonl": lines(ROWS[:1]),
        "sums/README.txt": "Some sums.",
        "sums/logo.png": "",
        "__MACOSX/sums/._a.jsonl": "\0",
    }
    write_zip(tmp_path / "a.zip", members)
    assert pairs(tmp_path / "a.zip") == TASKS
    assert load(tmp_path / "a.zip")[0].origin.endswith("a.zip/sums/a.jsonl, line 1")


def test_the_splits_of_a_folder_or_a_zip_are_never_joined(tmp_path):
    (tmp_path / "sums").mkdir()
    pd.DataFrame(ROWS[:2]).to_parquet(tmp_path / "sums/train-00000.parquet")
    pd.DataFrame(ROWS[2:]).to_parquet(tmp_path / "sums/test-00000.parquet")
    write_zip(tmp_path / "a.zip", {"train.jsonl": lines(ROWS[:2]), "test.csv": table(ROWS[2:])})
    for location in (tmp_path / "sums", tmp_path / "a.zip"):
        with pytest.raises(UserError, match=r"the splits test, train.*\?split=train"):
            load(location)
        assert pairs(f"{location}?split=train") + pairs(f"{location}?split=test") == TASKS


def write_parquet_files(folder, *names):
    """Write files whose only prompt is their own name."""
    for name in names:
        (file := folder / f"{name}.parquet").parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"prompt": [name]}), file)


@pytest.mark.parametrize(
    ("split", "wanted", "others"),
    [
        ("train", ["train"], ["eval"]),
        ("training", ["training"], ["testing"]),
        ("train", ["sums_train-0", "sums_train-1"], ["unseen"]),
        ("train_sft", ["train_sft-0"], ["train_gen-0", "test_sft-0"]),
        ("train", ["train/part-1", "train/train-0"], ["test/test-0"]),
    ],
)
def test_a_split_is_chosen_by_its_full_name(tmp_path, split, wanted, others):
    write_parquet_files(tmp_path, *wanted, *others)
    with pytest.raises(UserError, match=rf"holds the splits .*\?split={split}'"):
        load(tmp_path)
    for location in (tmp_path, tmp_path / "**/*.parquet"):
        assert [task.prompt for task in load(f"{location}?split={split}")] == wanted
        with pytest.raises(UserError, match=f"holds the splits .*{split}"):
            load(f"{location}?split=dev")
    assert len(load(tmp_path / "**/*.parquet")) == len(wanted + others)


def test_an_option_that_a_file_cannot_follow_is_refused(tmp_path):
    write_parquet_files(tmp_path, "all")
    for option in ("split", "sheet"):
        with pytest.raises(UserError, match=rf"Remove `\?{option}="):
            load(f"{tmp_path}/all.parquet?{option}=train")


@pytest.mark.parametrize(
    "row",
    [
        {"tools": [{"name": "f", "parameters": {}}], "question": "a"},
        {"system": [{"type": "text", "text": "Be brief."}], "question": "a"},
        {"question": "a", "cases": [{"input": "1"}], "examples": [{"question": "b"}]},
        {"instruction": "a", "cases": [{"n": 1}]},
    ],
)
def test_a_single_row_may_hold_lists_of_objects(tmp_path, row):
    (task,) = load(parts.write_jsonl(tmp_path / "a.jsonl", [row]))
    assert (task.prompt, task.columns) == ("a", row)


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    train, test = map(datasets.Dataset.from_list, (ROWS[:2], ROWS[2:]))
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    datasets.DatasetDict(easy=train).save_to_disk(tmp_path / "other")
    assert pairs(tmp_path / "one") + pairs(f"{tmp_path}/both?split=test") == TASKS
    (train,), (val,) = splits(tmp_path / "both", val=tmp_path / "both")
    assert [(task.prompt, task.answer) for task in (*train, *val)] == TASKS
    with pytest.raises(UserError, match="has the splits easy"):
        load(tmp_path / "other")
    for location in ("one?split=answer", "one?split=train", "both?split=dev"):
        with pytest.raises(UserError, match=f"has no split `{location.partition('=')[2]}`"):
            load(tmp_path / location)


GOOD = b'{"prompt": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "has no rows"),
        ("a.json", b"[]", "has no rows"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.jsonl", GOOD + b'\n{"prompt": "b"', "line 3: not valid JSON"),
        ("a.jsonl", b"{'prompt': 'a'}\n" + GOOD, "line 1: not valid JSON"),
        ("a.jsonl", GOOD + GOOD.strip() * 2, "line 2: not valid JSON .More follows"),
        ("a.jsonl", GOOD + b"[1]", "line 2: not an object"),
        ("a.jsonl", GOOD + b'{"prompt": "a", "prompt": "b"}', "line 2: .*`prompt` is given twice"),
        ("a.jsonl", GOOD + b"[" * 100_000, "line 2: values are nested over 64"),
        ("a.jsonl", b'{"prompt": "a", "b":' + b"[" * 70 + b"]" * 70 + b"}", "nested over 64"),
        ("a.json", b"[" * 100_000, "nested over 64"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .*ends too soon"),
        ("a.json", b'[{"prompt": "a"},\n\n{"prompt": b}]', "line 3: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: .*Expecting ','"),
        ("a.json", b'{"data": [{"prompt": "a"} {"prompt": "b"}]}', "line 1: .*Expecting ','"),
        ("a.json", b'{"prompt": "a"\n"answer": "b"}', "line 2: .*Expecting ','"),
        ("a.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "both hold rows"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xe9"}', "line 2: not valid UTF-8"),
        ("a.json", b'{"prompt": "Solve:", "data": [{"prompt": "a"}]}', "`data` may be the list"),
        ("a.json", b'{"prompt": "a",\n"prompt": "b"}', "line 2: .*expected a new name"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "line 1: a character is not valid"),
        ("a.jsonl", GOOD.decode().encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.csv", b"prompt,answer\na,1\nb, c,2\n", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", b'prompt,answer\n"a\nb",1\nTotal\n', "line 4 has 1 cells"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell does not close"),
        ("a.csv", b'prompt,answer\n"b" c,2\n', "line 2: a quoted cell is followed by more"),
        ("a.csv", b"prompt,answer,Answer\na,1,2\n", "two columns are called `Answer`"),
        ("a.csv", b"kind,text\nquestion,1+1\nquestion,2+2\n", "one of: kind, text"),
        ("a.csv", b"PAR1", "is not text"),
        ("a.csv", b"PK\x03\x04", "cannot read"),
        ("a.zip", b"prompt\na", "is not text or a zip archive"),
        ("a.xlsx", b"junk", "cannot read"),
        ("a.json", b'[["a", "1"]]', "not an object"),
        ("a.json", b'{"prompt": {"a": "b", "c": "d"}}', "line 1"),
        ("a.json", b'{"columns": ["prompt", "prompt"], "data": [["a", "b"]]}', "two columns"),
        (
            "a.json",
            b'{"prompt": {"0": "a"}, "answer": {"0": 1, "1": 2}}',
            "row 2: `prompt` is empty",
        ),
        ("a.csv.gz", gzip.compress(b"prompt\na\n" * 50)[:-9], "cannot read .*ended before"),
        ("a.parquet", b"junk", "cannot read"),
        ("a.pkl", b"junk", "Give a .jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as raised:
        load(tmp_path / name)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", GOOD + b'{"prompt": "'), ("a.json", b'[\n{"prompt": "'), ("a.csv", b'prompt\n"')],
)
def test_a_row_over_the_limit_is_refused_without_reading_on(tmp_path, name, start):
    unreadable = gzip.compress(start + b"a" * 4 * MAX_ROW_SIZE, 1)[:-100]
    (tmp_path / f"{name}.gz").write_bytes(unreadable)
    with pytest.raises(UserError, match="line 2: the row is over the limit of 16 MiB"):
        load(tmp_path / f"{name}.gz")


def test_a_parquet_row_over_the_limit(tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b" * (MAX_ROW_SIZE + 1)]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 2: the row is over the limit"):
        load(tmp_path / "a.parquet")


@pytest.mark.parametrize(("name", "message"), [("gone*.jsonl", "no file at"), ("", "a folder")])
def test_a_location_that_is_not_a_readable_file(tmp_path, name, message):
    with pytest.raises(UserError, match=f"`data.train`: .*{message}"):
        load(tmp_path / name)


def test_a_hugging_face_dataset(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "sums").mkdir()
    for split, rows in (("train", ROWS[:2]), ("test", ROWS[2:])):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"sums/{split}.parquet")
    load_builder, asked = datasets.load_dataset_builder, []

    def from_the_folder(name, subset, **options):
        asked.append((name, subset))
        return load_builder(str(tmp_path / "sums"), **options)

    assert pairs(f"hf:{tmp_path}/sums?split=test") == TASKS[2:]
    monkeypatch.setattr(datasets, "load_dataset_builder", from_the_folder)
    (train,), (val,) = splits("some-one/sums-v1.5?subset=main", val="some-one/sums-v1.5")
    assert [(task.prompt, task.answer) for task in (*train, *val)] == TASKS
    assert asked == [("some-one/sums-v1.5", "main"), ("some-one/sums-v1.5", None)]


@pytest.mark.parametrize(
    ("module", "location"),
    [("datasets", "hf:a/b"), ("s3fs", "s3://a/b.jsonl"), ("reasoning_gym", "gym:countdown")],
)
def test_a_missing_extra_is_named(monkeypatch, module, location):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match="needs the extra .*pip install"):
        load(location)


CELLS = st.text(
    st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from(',;\t"\n')
).filter(str.strip)
TABLES = st.lists(
    st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), min_size=1, max_size=5
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=5,
)


@given(TABLES, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]), st.booleans())
def test_any_table_comes_back_as_written(tmp_path_factory, rows, delimiter, encoding, titled):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    file.write_bytes(("Sums\n" * titled + table(rows, delimiter=delimiter)).encode(encoding))
    assert [task.columns for task in load(file)] == rows


@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS, "more": VALUES}), min_size=1, max_size=4),
    st.sampled_from([lines, json.dumps, lambda rows, **how: json.dumps({"data": rows}, **how)]),
    st.sampled_from([None, 0, 2]),
)
def test_any_json_comes_back_as_written(tmp_path_factory, rows, write, indent):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(write(rows, indent=indent), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_AHEAD", 24)
        assert [task.columns for task in load(file)] == rows


@given(
    st.sampled_from(sorted(SAVED)), st.integers(0, 150), st.integers(0, 9), st.binary(max_size=3)
)
def test_any_damage_gives_tasks_or_a_message(tmp_path_factory, name, place, lost, added):
    content, file = SAVED[name].encode(), tmp_path_factory.getbasetemp() / name
    file.write_bytes(content[:place] + added + content[place + lost :])
    try:
        outcome = load(file)[0].origin
    except UserError as error:
        outcome = str(error)
    assert name in outcome
