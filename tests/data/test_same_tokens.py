"""A conversation gives the same tokens from JSONL, Parquet, CSV and memory."""

import json
import random
import string

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from burnish.config.schema import DataConfig
from burnish.data.in_memory import register_tables
from burnish.data.row_formats import SftFormat
from burnish.data.splits import load_splits
from burnish.training.offline_responses import tokenize_replies
from tests.support import parts, tiny

WORDS = [
    "tide",
    "it's",
    '"so"',
    "a,b",
    "x\ny",
    "é",
    "None",
    "[1 2]",
    "{'a' 'b'}",
    "\\n",
    "007",
    "nan",
]
PARAMETERS = {
    "tide": {"port": "string", "days": "integer", "exact": "boolean"},
    "route": {"stops": "array", "speed": "number", "boat": "object"},
    "clock": {},
}
TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def random_row(rng, complete):
    """A conversation with random optional fields, or with all of them if `complete`."""

    def text():
        return " ".join(["a", *rng.choices(WORDS, k=3)])

    def some(fields):
        return {name: value for name, value in fields.items() if complete or rng.random() < 0.6}

    def value(kind):
        return {
            "string": text(),
            "integer": rng.randrange(-9, 9),
            "boolean": rng.random() < 0.5,
            "number": rng.randrange(9) + 0.5,
            "array": rng.choices(WORDS, k=2 if complete else rng.randrange(3)),
            "object": some({"name": text(), "flag": text()}),
        }[kind]

    messages, tools = [{"role": "user", "content": text()}], []
    for name, kinds in some(PARAMETERS).items():
        properties = {parameter: {"type": kind} for parameter, kind in kinds.items()}
        function = {"name": name, "description": text(), "parameters": {"properties": properties}}
        tools.append({"type": "function", "function": function})
        arguments = some({parameter: value(kind) for parameter, kind in kinds.items()})
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        fields = some({"content": text(), "reasoning_content": text()})
        messages.append({"role": "assistant", "tool_calls": [call], **fields})
        messages.append({"role": "tool", "content": text(), **some({"name": name})})
    messages.append({"role": "assistant", "content": text(), **some({"reasoning": text()})})
    return {"messages": messages, "tools": tools, **some({"system": text()})}


@pytest.mark.parametrize("seed", range(3))
def test_every_format_gives_the_same_tokens(tmp_path, seed):
    rng = random.Random(seed)
    # Parquet orders an object's fields as they first appear, so the first row has them all.
    rows = [random_row(rng, complete=n == 0) for n in range(8)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "a.parquet")
    parts.write_jsonl(tmp_path / "padded.jsonl", table.to_pylist())
    pd.DataFrame(rows).to_csv(tmp_path / "python.csv", index=False)
    table.to_pandas().to_csv(tmp_path / "numpy.csv", index=False)
    as_json = [row | {x: json.dumps(row[x]) for x in ("messages", "tools")} for row in rows]
    pd.DataFrame(as_json).to_csv(tmp_path / "json.csv", index=False)
    files = list(tmp_path.iterdir())
    in_memory = {"memory:list": rows, "memory:frame": table.to_pandas()}

    tokenizer = tiny.make_tokenizer(TEMPLATE)
    tokenizer.add_tokens([*string.ascii_uppercase, *string.punctuation, "é"])
    chat = parts.make_chat(tokenizer)

    def tokens(path):
        (tasks,), _ = load_splits(DataConfig(train=path, val_fraction=0), row_format=SftFormat)
        return [tokenize_replies(chat, task) for task in tasks]

    expected = tokens(parts.write_jsonl(tmp_path / "a.jsonl", rows))
    for row, ((*_, last),) in zip(rows, expected, strict=True):
        text = chat.decode(last.prompt_ids + last.response_ids, special=True)
        names = [tool["function"]["name"] for tool in row["tools"]]
        assert [text.count(f'"name": "{name}"') for name in names] == [2] * len(names)
        assert (row.get("system", "") in text, "<unk>" in text) == (True, False)
    with register_tables(in_memory):
        for path in (*files, *in_memory):
            assert tokens(path) == expected, path
