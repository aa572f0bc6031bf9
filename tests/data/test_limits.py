"""Input that is far too large is refused or dropped before it is expanded or tokenized."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from dataclasses import replace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import PreTrainedTokenizerBase

from burnish import UserError
from burnish.config.schema import DataConfig
from burnish.data import lengths, table
from burnish.data.lengths import PromptLengthFilter, TokenLimit
from burnish.data.readers import limits
from burnish.data.readers.arrow_rows import decoded_size
from burnish.data.splits import fingerprint
from burnish.launch.prepare_tasks import make_encoder
from tests.support import parts
from tests.support.tasks import load, splits

TEXT = "a" * 2**14
ROWS = 4096
"""So many copies of `TEXT` are 64 MiB."""
EXPANDS = "expands past the limit"
POOLS = []


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(limits, "BASE_LIMIT_BYTES", 2**20)
    monkeypatch.setattr(limits, "PARQUET_BASE_LIMIT_BYTES", 2**20)


@pytest.fixture
def peak_arrow_bytes():
    """Calls a function, and gives the most memory that Arrow held meanwhile."""
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))  # a pool must outlive its buffers

    def measure(action):
        pa.set_memory_pool(pool)
        try:
            action()
        finally:
            pa.set_memory_pool(usual)
        return pool.max_memory()

    return measure


def repeated(text=TEXT, rows=ROWS):
    return pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), [text])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def parquet(column, **options):
    file = io.BytesIO()
    rows = pa.table({"prompt": repeated("p", len(column)), "more": column})
    pq.write_table(rows, file, **{"compression": "zstd", "store_schema": False} | options)
    return file.getvalue()


def late_repeats():
    return pa.DictionaryArray.from_arrays([0] * 20_000 + [1] * ROWS, ["b", TEXT])


def delta(column, path):
    return parquet(column, use_dictionary=False, column_encoding={path: "DELTA_BYTE_ARRAY"})


PARQUET_BOMBS = {
    "dictionary": lambda: parquet(repeated()),
    "categorical": lambda: parquet(repeated(), store_schema=True),
    "dictionary in late rows": lambda: parquet(late_repeats()),
    "dictionary in one row": lambda: parquet(one_list(repeated())),
    "small row groups": lambda: parquet(repeated(), row_group_size=1024),
    "run of rows": lambda: parquet(pa.nulls(2**18)),
    "run of nulls in one row": lambda: parquet(one_list(pa.nulls(2**21, pa.int64()))),
    "null lists of a fixed size": lambda: parquet(
        pa.nulls(64, pa.list_(pa.int8(), 2**15)), store_schema=True
    ),
    "fixed width": lambda: parquet(pa.array([TEXT] * 512, pa.binary(len(TEXT)))),
    "compressed page": lambda: parquet(pa.array([TEXT * 64] * 12), use_dictionary=False),
    "shared prefixes": lambda: delta(pa.array([TEXT] * 1024), "more"),
    "shared prefixes in one row": lambda: delta(
        one_list(pa.array([TEXT] * 1024)), "more.list.element"
    ),
    "gzipped": lambda: gzip.compress(parquet(repeated())),
}


@pytest.mark.parametrize("kind", PARQUET_BOMBS)
def test_a_parquet_file_is_refused_before_it_expands(
    tmp_path, small_budget, peak_arrow_bytes, kind
):
    (tmp_path / "a.parquet").write_bytes(PARQUET_BOMBS[kind]())

    def refuse():
        with pytest.raises(UserError, match="a.parquet.* expands? past the limit of 1 MiB"):
            load(tmp_path / "a.parquet")

    assert peak_arrow_bytes(refuse) < 2**23


@pytest.mark.parametrize(
    ("name", "start", "piece", "count"),
    [
        ("a.jsonl.gz", b'{"prompt": "', b"a", 2**23),
        ("a.jsonl.gz", b"", b"\n", 2**16),
        ("a.json.gz", b"[", b"{},", 2**16),
        ("a.csv.gz", b"prompt\r", b"a\r", 2**16),
    ],
)
def test_a_gzip_file_is_refused_as_it_expands(tmp_path, small_budget, name, start, piece, count):
    (tmp_path / name).write_bytes(gzip.compress(start + piece * count))
    with pytest.raises(UserError, match=f"{name} {EXPANDS}"):
        load(tmp_path / name)


def test_the_files_of_a_glob_share_one_limit(tmp_path, small_budget):
    for number in range(4):
        (tmp_path / f"{number}.parquet").write_bytes(parquet(repeated(rows=56)))
    assert len(load(tmp_path / "0.parquet")) == 56
    with pytest.raises(UserError, match=EXPANDS):
        load(tmp_path / "*.parquet")


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def arrow(column, new=pa.ipc.new_stream, **options):
    file, rows = io.BytesIO(), pa.table({"prompt": column})
    with new(file, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows)
    return file.getvalue()


def lines(rows):
    return b'{"prompt": "a"}\n' * rows


DATASET_FILES = {
    "train.parquet": lambda rows: parquet(repeated("a", rows)),
    "train.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "train.jsonl.bz2": lambda rows: bz2.compress(lines(rows // 8 or rows)),
    "train.jsonl.xz": lambda rows: lzma.compress(lines(rows), preset=0),
    "train.zip": lambda rows: zipped("train.jsonl", lines(rows)),
    "train.arrow": lambda rows: arrow(pa.array([TEXT] * min(rows, 1024)), compression="zstd"),
    "train.1.arrow": lambda rows: arrow(repeated(TEXT, min(rows, ROWS)), pa.ipc.new_file),
}


@pytest.mark.parametrize("name", DATASET_FILES)
def test_a_datasets_files_are_measured_before_they_are_unpacked(
    tmp_path, monkeypatch, small_budget, name
):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for folder, rows in (("large", 2**17), ("small", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_bytes(DATASET_FILES[name](rows))
    with pytest.raises(UserError, match=f"{name}.* {EXPANDS}"):
        load(f"hf:{tmp_path}/large")
    assert not list((tmp_path / "cache").rglob("*.arrow"))
    assert len(load(f"hf:{tmp_path}/small")) == 3


def workbook(text, rows, first_row=2):
    """Return an .xlsx file whose sheet repeats one shared string."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"] = "prompt"
    for row in range(first_row, first_row + rows):
        book.active.cell(row, 1, text)
    book.save(file)
    return file.getvalue()


def padded_workbook():
    file = io.BytesIO(workbook("a", 1))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("xl/padding.xml", b" " * 2**23)
    return file.getvalue()


ARCHIVE_BOMBS = {
    "a.zip": lambda: zipped("a.jsonl", lines(2**17)),
    "nested.zip": lambda: zipped("a.jsonl.gz", gzip.compress(lines(2**17))),
    "parquet.zip": lambda: zipped("a.parquet", parquet(repeated())),
    "repeats.xlsx": lambda: workbook(TEXT, 1024),
    "gap.xlsx": lambda: workbook("a", 1, first_row=2**20),
    "padded.xlsx": padded_workbook,
}


@pytest.mark.parametrize("name", ARCHIVE_BOMBS)
def test_an_archive_or_a_workbook_is_refused_as_it_expands(tmp_path, small_budget, name):
    (tmp_path / name).write_bytes(ARCHIVE_BOMBS[name]())
    with pytest.raises(UserError, match=f"{name}.* {EXPANDS}"):
        load(tmp_path / name)


def test_a_saved_dataset_is_measured_before_it_is_opened(tmp_path, small_budget):
    import datasets

    datasets.Dataset.from_dict({"prompt": ["a"]}).save_to_disk(tmp_path / "saved")
    (file,) = (tmp_path / "saved").glob("*.arrow")
    file.write_bytes(DATASET_FILES["train.arrow"](1024))
    with pytest.raises(UserError, match=EXPANDS):
        load(tmp_path / "saved")


def test_a_column_of_a_pandas_table_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_SIZE", 1000)
    prompts = {n: f"question {n}" for n in range(9000)}
    (tmp_path / "a.json").write_text(json.dumps({"prompt": prompts}))
    assert len(load(tmp_path / "a.json")) == 9000
    (tmp_path / "a.json").write_text(json.dumps({"prompt": prompts | {7: "a" * 1001}}))
    with pytest.raises(UserError, match="row 8: the row is over the limit"):
        load(tmp_path / "a.json")


def test_rows_that_share_a_long_system_message_load(tmp_path, small_budget):
    system = {"role": "system", "content": " ".join(map(str, range(1000)))}
    rows = [
        {"prompt": [system, {"role": "user", "content": f"What is {n**5} + {n**7}?"}]}
        for n in range(600)
    ]
    found, path = pa.Table.from_pylist(rows), "prompt.list.element.content"
    pq.write_table(found, tmp_path / "dictionary.parquet")
    pq.write_table(found, tmp_path / "fallback.parquet", dictionary_pagesize_limit=2**13)
    encoding = {"use_dictionary": False, "column_encoding": {path: "DELTA_BYTE_ARRAY"}}
    pq.write_table(found, tmp_path / "delta.parquet", **encoding)
    (tmp_path / "a.parquet.gz").write_bytes(
        gzip.compress((tmp_path / "delta.parquet").read_bytes())
    )
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    for file in tmp_path.iterdir():
        assert [task.columns for task in load(file)] == rows


def test_the_default_limit_allows_a_constant_few_shot_column_but_not_gigabytes(
    tmp_path, peak_arrow_bytes
):
    questions = [f"{n % 999} + {n % 997}?" for n in range(40_000)]
    for name, size in (("few-shot", 8500), ("huge", 2**16)):
        rows = pa.table({"question": questions, "shots": repeated("a" * size, len(questions))})
        pq.write_table(rows, tmp_path / f"{name}.parquet", store_schema=False)
    assert (tmp_path / "few-shot.parquet").stat().st_size < 400_000
    assert len(splits(tmp_path / "few-shot.parquet", val_fraction=0).train[0]) == 40_000

    def refuse():
        with pytest.raises(UserError, match=f"{EXPANDS} of 512 MiB"):
            load(tmp_path / "huge.parquet")

    assert peak_arrow_bytes(refuse) < 2**23


def test_the_decoded_size_counts_each_copy():
    shared = pa.array(["ab", None, "cdefg", "ab"]).dictionary_encode()
    assert [decoded_size(x) for x in (shared, shared[1:2])] == [4 * 8 + 2 + 5 + 2, 8]
    assert decoded_size(one_list(repeated("abc", 10))) == 8 + 10 * (8 + 3)
    assert decoded_size(pa.array([{"a": None, "b": True}] * 10)) == 10 * 3 * 8
    pairs = pa.array([[(1, 2)], [(3, 4), (5, 6)]], pa.map_(pa.int8(), pa.int8()))
    assert decoded_size(pairs[1:]) == 8 + 2 * 3 * 8


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "".join(f'{{"prompt": "a", "c{n}": 1}}\n' for n in range(1100)), "line 1000"),
        ("a.json", json.dumps(dict.fromkeys(range(1100), 1), indent=1), "line 1"),
        ("a.csv", "prompt" + "".join(f",c{n}" for n in range(1100)) + "\na", "line 1"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_too_many_columns(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{message}: there are over 1000 columns"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "prompt\n" + '"a\nb",' * 500),
        ("a.json", json.dumps({f"c{n}": "a" * 100 for n in range(20)}, indent=1)),
    ],
    ids=["csv", "json"],
)
def test_a_row_of_many_short_lines_has_the_limit_of_a_row(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_ROW_SIZE", 1000)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=r"line \d: the row is over the limit"):
        load(tmp_path / name)


def test_large_rows_are_held_a_few_at_a_time(tmp_path, monkeypatch):
    rows = [{"prompt": f"q{n}" * (1 + n % 40)} for n in range(300)]
    file = parts.write_jsonl(tmp_path / "a.jsonl", rows)
    usual = list(map(fingerprint, splits(file)))
    monkeypatch.setattr(table, "_BLOCK_BYTES", 200)
    assert max(map(len, splits(file).train[0]._table.blocks())) < 12
    assert list(map(fingerprint, splits(file))) == usual
    assert [task.columns for task in load(file)] == rows


HUGE = "one two " * 2**15
HUGE_TOOL = {"type": "function", "function": {"name": "f", "description": HUGE, "parameters": {}}}
ASKED = {"role": "user", "content": "q"}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("algorithm", "overlong", "row", "kept"),
    [
        ("grpo", "drop", {"prompt": HUGE}, 1),
        ("grpo", "cut", {"prompt": HUGE}, 2),
        ("grpo", "drop", {"prompt": [ASKED, said("a")] * 2**13 + [ASKED]}, 1),
        ("sft", "cut", {"prompt": HUGE, "completion": "a"}, 2),
        ("sft", "cut", {"prompt": "q", "completion": HUGE}, 1),
        ("sft", "drop", {"prompt": "q", "completion": "a", "tools": json.dumps([HUGE_TOOL])}, 1),
        ("dpo", "drop", {"prompt": "q", "chosen": "a", "rejected": HUGE}, 1),
        ("reward_model", "drop", {"prompt": "q", "chosen": HUGE, "rejected": "a"}, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_row_is_never_tokenized_whole(
    command, tiny_model, tmp_path, monkeypatch, algorithm, overlong, row, kept
):
    tokenize, sizes = PreTrainedTokenizerBase.__call__, []

    def recording(self, *inputs, **options):
        for texts in inputs:
            sizes.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return tokenize(self, *inputs, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", recording)
    monkeypatch.setattr(lengths, "LONG_TEXT", 2**12)
    short = {name: name for name in row if name != "tools"}
    parts.write_jsonl(tmp_path / "a.jsonl", [row, short])
    settings = [f"model={tiny_model()}", f"algorithm={algorithm}", f"data.overlong={overlong}"]
    settings += ["rollout.max_new_tokens=8"] * (algorithm == "grpo")
    status, out, err = command("data", "a.jsonl", *settings, "--jsonl")
    assert (status, len(out.splitlines())) == (0, kept)
    assert "line 1 with too many to count" in err
    assert "1 prompts are too far over the limit" in command("data", "a.jsonl", *settings)[1]
    assert max(sizes) <= 2**14


@pytest.mark.parametrize("spare", [0, -1])
def test_counting_in_pieces_leaves_the_limit_exact(monkeypatch, spare):
    monkeypatch.setattr(lengths, "LONG_TEXT", 1000)
    monkeypatch.setattr(lengths, "_CHUNK_CHARACTERS", 250)
    chat, task = parts.make_chat(), parts.make_task("a</s>b<user>" * 200)
    (ids,) = chat.encode([task])
    length_filter = PromptLengthFilter(
        make_encoder(chat, chat.encode), TokenLimit(len(ids) + spare, ""), DataConfig()
    )
    (question,) = length_filter.tokenize([task])
    assert (question.prompt_ids, length_filter.fits(question)) == (ids, not spare)

    cutting = replace(length_filter, config=DataConfig(overlong="cut"))
    longer = next(cutting.tokenize([parts.make_task("x" * 20_000)]))
    assert not longer.prompt_ids
    assert len(cutting.fit(longer).prompt_ids) == len(ids) + spare
