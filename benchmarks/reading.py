"""Measure the start-up time and memory of loading a dataset of a million rows.

python -m benchmarks.reading
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.config.schema import DataConfig
from burnish.data.splits import fingerprint, load_splits

ROWS = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", help="measure only this file, and print JSON")
    if given := parser.parse_args().file:
        print(json.dumps(measure(given)))
        return
    print("| File | Size | Seconds | Over parsing alone | Memory | Over the size as JSONL |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for stem, rows in (("plain", plain_rows), ("verl", verl_rows)):
            files = write(folder / stem, rows)
            parsing, text_size = parse(files[0]), files[0].stat().st_size
            for file in files:
                command = [sys.executable, "-m", "benchmarks.reading", str(file)]
                seconds, peak = json.loads(subprocess.check_output(command))
                print(
                    f"| {file.name} | {file.stat().st_size / 1e6:.0f} MB | {seconds:.1f} | "
                    f"{seconds / parsing:.1f}x | {peak / 1e6:.0f} MB | {peak / text_size:.2f}x |",
                    flush=True,
                )
                file.unlink()


def plain_rows() -> Iterator[dict[str, Any]]:
    """Yield question and answer rows of random words, which compress worse than prose."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=2 + n % 7)) for n in range(20_000)]
    for number in range(ROWS):
        yield {"question": " ".join(rng.choices(words, k=35)), "answer": str(number)}


def verl_rows() -> Iterator[dict[str, Any]]:
    """Yield the same rows in verl's nested format."""
    for number, row in enumerate(plain_rows()):
        yield {
            "data_source": "words",
            "prompt": [{"role": "user", "content": row["question"]}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            "extra_info": {"index": number},
        }


def write(stem: Path, make_rows: Any) -> list[Path]:
    """Write the rows as JSONL, Parquet and (if they are flat) CSV. Returns paths in that order."""
    jsonl, parquet, table = (stem.with_suffix(x) for x in (".jsonl", ".parquet", ".csv"))
    rows, first = make_rows(), next(make_rows())
    flat = all(isinstance(value, str) for value in first.values())
    schema = pa.Table.from_pylist([first]).schema
    with (
        jsonl.open("w") as lines,
        table.open("w") as cells,
        pq.ParquetWriter(parquet, schema) as out,
    ):
        writer = csv.DictWriter(cells, list(first))
        writer.writeheader()
        while some := list(islice(rows, 100_000)):
            lines.writelines(json.dumps(row) + "\n" for row in some)
            out.write_table(pa.Table.from_pylist(some, schema))
            writer.writerows(some if flat else [])
    return [jsonl, parquet, *[table] * flat]


def parse(file: Path) -> float:
    """Return the seconds that it takes only to parse a JSONL file, as a baseline."""
    started = time.perf_counter()
    with file.open() as lines:
        for line in lines:
            json.loads(line)
    return time.perf_counter() - started


def measure(file: str) -> tuple[float, int]:
    """Load and fingerprint a file as a run does. Returns the seconds and the added peak bytes."""
    before, started = _peak(), time.perf_counter()
    for sources in load_splits(DataConfig(train=file)):
        fingerprint(sources)
    return time.perf_counter() - started, _peak() - before


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()
