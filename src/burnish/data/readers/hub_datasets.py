"""Reads Hugging Face datasets, checking their files' sizes before `datasets` unpacks them."""

import io
import os
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from burnish.data.readers import limits
from burnish.data.readers.arrow_rows import BATCH_ROWS, decoded_size, parquet_batches, read_batches
from burnish.data.readers.json_rows import read_objects
from burnish.data.readers.rows import Rows
from burnish.errors import UserError, did_you_mean, import_extra

_OPTIONS = ("subset", "split", "revision")
_SAVED_MARKERS = ("state.json", "dataset_dict.json")
_CHUNK_BYTES = 2**20
_FRAME_MAGICS = np.frombuffer(limits.ZSTD + limits.LZ4, "<u4")


def is_saved_dataset(name: str) -> bool:
    """Whether `name` is a folder that `save_to_disk` wrote."""
    return any(os.path.isfile(os.path.expanduser(f"{name}/{x}")) for x in _SAVED_MARKERS)  # noqa: PTH111, PTH113


def load_dataset(location: str, name: str, options: Mapping[str, str], key: str) -> Rows:
    """Read the dataset `name` from the Hub or a folder.

    `key` is the setting that names the dataset, and `location` is its value. Both are for messages.
    """
    datasets = import_extra("datasets", "datasets", f"`{key}`: the dataset {location}")
    if unknown := options.keys() - _OPTIONS:
        hint = did_you_mean(min(unknown), _OPTIONS)
        raise UserError(f"`{key}`: a dataset has no option `{min(unknown)}`. {hint}")

    class MeasuringDownloadManager(datasets.DownloadManager):  # type: ignore[misc, name-defined]
        def download(self, urls: Any) -> Any:
            downloaded = super().download(urls)
            _measure(map(Path, self.downloaded_paths.values()), location)
            return downloaded

    split = options.get("split")
    try:
        if is_saved_dataset(name):
            _measure(Path(name).expanduser().rglob("*"), location)
            found = datasets.load_from_disk(Path(name).expanduser())
            if split and split not in (splits := found if isinstance(found, dict) else ()):
                advice = did_you_mean(split, splits) if splits else "Remove `?split=`."
                raise UserError(f"`{key}`: {name} has no split `{split}`. {advice}")
            found = found[split] if split else found
        else:
            builder = datasets.load_dataset_builder(
                name, options.get("subset"), revision=options.get("revision")
            )
            config = datasets.DownloadConfig(
                use_etag=False, token=builder.token, storage_options=builder.storage_options
            )
            manager = MeasuringDownloadManager(download_config=config, base_path=builder.base_path)
            builder.download_and_prepare(dl_manager=manager)
            found = builder.as_dataset(split=split)
    except UserError:
        raise
    except Exception as error:  # The Hub, the network and each format have their own errors.
        raise UserError(
            f"`{key}`: {name} is not a file, and does not load as a Hugging Face dataset: "
            f"{' '.join(str(error).split())[:300]} Name a split as '{name}?subset=NAME&split=NAME'."
        ) from None
    return read_dataset(found, location, key, f"'{name}?split=NAME'")


def read_dataset(dataset: Any, name: str, key: str, example: str) -> Rows:
    """Read the rows of a Dataset, or of one split of a DatasetDict.

    The split is `train`, except that `key="data.val"` takes `validation` or else `test`. If the
    split is missing, the error shows `example` as the syntax for choosing one.
    """
    if isinstance(dataset, dict):
        defaults = ("validation", "test") if key == "data.val" else ("train",)
        if not (found := [dataset[split] for split in defaults if split in dataset]):
            splits = ", ".join(dataset)
            raise UserError(f"`{key}`: {name} has the splits {splits}. Name one, as in {example}.")
        dataset = found[0]
    if not hasattr(dataset, "__len__"):
        raise UserError(f"`{key}` is an IterableDataset. Pass `list(dataset.take(N))` instead.")
    if dataset.format["type"] == "custom":  # Reading Arrow would bypass `with_transform`.
        return read_objects(dataset, name)
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    return read_batches((batch for table in tables for batch in table.to_batches()), name)


def _measure(paths: Iterable[Path], location: str) -> None:
    """Raise `UserError` if the files decompress past the size limit. Their data is discarded."""
    budget = limits.SizeBudget()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as stored:
            for name, file in limits.unpack(stored, f"{location} ({path.name})", budget):
                head = file.peek(8)
                if head.startswith(limits.PARQUET):
                    deque(parquet_batches(file, name, budget), maxlen=0)
                elif head.startswith((limits.ARROW_FILE, limits.ARROW_STREAM)):
                    _charge_arrow(file, name, budget)
                elif file is not stored:  # A decompressed stream is charged as it is read.
                    deque(iter(partial(file.read, _CHUNK_BYTES), b""), maxlen=0)


def _charge_arrow(file: IO[bytes], name: str, budget: limits.SizeBudget) -> None:
    """Count the decompressed and decoded size of an Arrow IPC file or stream against `budget`.

    pyarrow decompresses a whole batch at once, so the buffers' uncompressed lengths are counted
    before any batch is read. The format aligns each compressed buffer to 8 bytes, and stores its
    uncompressed length in the 8 bytes before it.
    """
    words = np.memmap(file, "<i8", "r", shape=(file.seek(0, io.SEEK_END) // 8,))
    for first in range(0, len(words), _CHUNK_BYTES):
        chunk = words[first : first + _CHUNK_BYTES + 1]
        starts_frame = np.isin(chunk[1:].view("<u4")[::2], _FRAME_MAGICS)
        lengths = chunk[:-1][starts_frame]
        budget.charge(int(lengths[(lengths > 0) & (lengths < 2**40)].sum()), name)
    file.seek(8 if words[:1].tobytes().startswith(limits.ARROW_FILE) else 0)
    for batch in pa.ipc.open_stream(file):
        budget.charge(limits.ROW_BYTES * len(batch), name)
        budget.charge(sum(map(decoded_size, batch.columns)), name)
