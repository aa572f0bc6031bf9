"""Images in datasets: the forms that they come in, the picture that they give, and bad ones."""

import base64
import io
import struct
import zlib

import datasets
import fsspec
import huggingface_hub
import numpy as np
import PIL.Image
import pytest

from burnish import UserError
from burnish.chat.image_files import load_image, to_data_url
from burnish.chat.image_parts import IMAGE_MARK
from burnish.config.schema import DataConfig
from burnish.data import in_memory
from burnish.data.splits import fingerprint, load_splits
from tests.data.test_readers import lines, write_zip
from tests.support import parts, vision

FIRST, SECOND = vision.make_image(0), vision.make_image(1)
QUADRANTS = np.array([[[200, 0, 0], [0, 200, 0]], [[0, 0, 200], [255, 255, 255]]], np.uint8)
PICTURE = PIL.Image.fromarray(QUADRANTS.repeat(16, 0).repeat(32, 1))


def saved(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def load(train, **settings):
    return load_splits(DataConfig(train=str(train), val_fraction=0, **settings))


def test_files_give_the_picture_that_a_viewer_shows():
    exif, sideways = PIL.Image.Exif(), PICTURE.rotate(90, expand=True)
    exif[0x0112] = 6
    clear = np.array(PICTURE.convert("RGBA"))
    clear[16:, 32:] = 0  # Transparent black.
    palette = PIL.Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2)).resize((64, 32), 0)
    palette.putpalette([*QUADRANTS.flatten().tolist()[:9], 0, 0, 0])
    gray = PICTURE.convert("L")
    deep = PIL.Image.fromarray(np.array(gray).astype(np.uint16) * 257)
    colored = [
        *(saved(sideways, kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        *(saved(palette, kind, transparency=3) for kind in ("PNG", "GIF")),
        saved(PIL.Image.fromarray(clear)),
        saved(PICTURE.convert("CMYK"), "JPEG"),
    ]
    grays = [saved(deep, kind) for kind in ("PNG", "TIFF", "PPM")]
    for data in colored + grays:
        expected = np.array(PICTURE if data in colored else gray.convert("RGB"), int)
        for image in (load_image(x, None) for x in (data, PIL.Image.open(io.BytesIO(data)))):
            # An engine reads the data URL with no such care.
            sent = PIL.Image.open(io.BytesIO(base64.b64decode(to_data_url(image).split(",")[1])))
            assert image.size == (64, 32)
            for picture in (image.to_pil(), sent.convert("RGB")):
                assert np.abs(np.array(picture) - expected)[8::16, 16::32].max() < 6, data[:16]


def test_every_form_of_a_row_gives_the_same_conversation(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    (file := tmp_path / "data/pictures/a.png").write_bytes(FIRST.data)
    url, text = to_data_url(FIRST), {"type": "text", "text": "what?"}

    def user(*content):
        return [{"role": "user", "content": list(content)}]

    rows = [
        {"prompt": "what?", "image": "pictures/a.png"},
        {"prompt": "what?", "image": "pictures\\a.png"},
        {"prompt": "what?", "images": [url.partition(",")[2]]},
        {"prompt": "<image>what?", "images": [{"image": file.as_uri()}]},
        {"prompt": user({"type": "image", "text": None}, text), "images": [str(file)]},
        {"prompt": user({"type": "image", "path": "pictures/a.png"}, text)},
        {"prompt": user({"type": "image_url", "image_url": {"url": url}}, text)},
        {"prompt": [{"role": "user", "content": "what?", "images": [url]}]},
    ]
    (tmp_path / "data/a.csv").write_text("prompt,images\nwhat?,['pictures/a.png']\n")
    columns = {"prompt": ["what?"], "img": [{"bytes": FIRST.data}]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("img", datasets.Image())
    dataset.to_parquet(tmp_path / "a.parquet")
    objects = [{"prompt": "what?", "image": x} for x in (FIRST.data, FIRST.to_pil(), file)]
    with in_memory.register_tables({"memory:train": objects, "memory:val": dataset}):
        loaded = [
            load(parts.write_jsonl(tmp_path / "data/a.jsonl", rows)),
            load(tmp_path / "data/a.csv"),
            load("memory:train"),
            *(load(x, image_key="img") for x in (tmp_path / "a.parquet", "memory:val")),
        ]
    tasks = [task for splits in loaded for task in splits.train[0]]
    assert len(tasks) == 14
    for task in tasks:
        (message,) = parts.make_chat().conversation(task).messages
        assert message["content"] == f"{IMAGE_MARK}what?"
        assert [x.to_pil() for x in message["images"]] == [FIRST.to_pil()], task.origin


def image_rows(*paths):
    return [{"prompt": "what?", "image": path} for path in paths]


def images_of(location):
    return [image for task in load(location).train[0] for image in task.images]


def test_a_relative_path_in_a_zip_starts_from_the_rows_folder(tmp_path):
    (tmp_path / "beside.png").write_bytes(FIRST.data)
    rows = lines(image_rows("a.png", "../a.png", "../../beside.png"))
    members = {"set/a.jsonl": rows, "set/a.png": FIRST.data, "a.png": SECOND.data}
    write_zip(tmp_path / "a.zip", members)
    for scheme in ("", "file://"):
        assert images_of(f"{scheme}{tmp_path}/a.zip") == [FIRST, SECOND, FIRST]
    write_zip(tmp_path / "a.zip", {"a.jsonl": lines(image_rows("beside.png"))})
    with pytest.raises(UserError, match="line 1: .*no file at .*a.zip/beside.png"):
        load(tmp_path / "a.zip")


def test_a_relative_path_in_a_dataset_starts_from_its_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(SECOND.data)
    dataset = datasets.Dataset.from_list(image_rows("a.png"))
    dataset.save_to_disk("saved")
    (tmp_path / "saved/a.png").write_bytes(FIRST.data)
    assert images_of("saved") == [FIRST]

    # The real client finds the image in a cache that is laid out as after a download.
    repository, commit = tmp_path / "hub/datasets--owner--charts", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "a.png").write_bytes(FIRST.data)
    parts.write_jsonl(snapshot / "train.jsonl", image_rows("a.png"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    builder = datasets.load_dataset_builder("json", data_files=str(snapshot / "train.jsonl"))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: builder)
    assert images_of(f"owner/charts?revision={commit}") == [FIRST]
    with pytest.raises(UserError, match="row 1: .*cannot be read, a.png"):
        load(f"owner/charts?revision={'b' * 40}")


def test_a_relative_path_in_a_remote_file_is_refused():
    fsspec.filesystem("memory").pipe("/charts/a.jsonl", lines(image_rows("a.png")).encode())
    with pytest.raises(UserError, match="line 1: .*relative to a remote file"):
        load("memory://charts/a.jsonl")


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_a_bad_image_names_its_row(tmp_path):
    files = {
        "good.png": FIRST.data,
        "half.jpg": saved(vision.make_image(0, 64, 64).to_pil(), "JPEG")[:1500],
        "page.png": b"<html>Not found</html>",
        "huge.png": with_size(FIRST.data, 8500, 8500),
        "bomb.png": with_size(FIRST.data, 10**5, 10**5),
        "film.gif": saved(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(180)]),
        "print.png": saved(PICTURE, "EPS"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for row, cause in [
        ({"image": "gone.png"}, "missing: there is no file at .*gone.png"),
        ({"image": "half.jpg"}, "corrupt"),
        ({"image": "page.png"}, "not a PNG"),
        ({"image": "print.png"}, "not a PNG"),
        ({"image": "huge.png"}, "million pixels"),
        ({"image": "bomb.png"}, "million pixels"),
        ({"image": "film.gif"}, "several frames"),
        ({"image": "http://127.0.0.1/a.png"}, "never fetched"),
        ({"image": {"image": "good.png", "max_pixels": 9}}, "its own `max_pixels`"),
        ({"image": "good.png", "prompt": "<image><image>"}, "1 images for 2"),
        ({"prompt": "<image>what?"}, "0 images for 1"),
    ]:
        rows = [{"prompt": "a", "image": "good.png"}, {"prompt": "b"} | row]
        with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{cause}"):
            load(parts.write_jsonl(tmp_path / "a.jsonl", rows))


def test_an_image_is_part_of_a_tasks_identity(tmp_path):
    def write(split, *images):
        (tmp_path / split).mkdir(exist_ok=True)
        for number, image in enumerate(images):
            (tmp_path / split / f"{number}.png").write_bytes(image.data)
        rows = [{"prompt": "what?", "image": f"{n}.png"} for n in range(len(images))]
        return str(parts.write_jsonl(tmp_path / split / "a.jsonl", rows))

    third = vision.make_image(2)
    splits = load(write("train", FIRST, SECOND, third), val=write("val", SECOND))
    assert [task.images for task in splits.train[0]] == [(FIRST,), (third,)]
    assert len(set(splits.train[0].digests)) == 2
    assert fingerprint(load(write("moved", FIRST, third)).train) == fingerprint(splits.train)
    assert fingerprint(load(write("moved", FIRST, SECOND)).train) != fingerprint(splits.train)


def test_a_file_that_changes_after_loading_is_refused(tmp_path):
    (file := tmp_path / "a.png").write_bytes(FIRST.data)
    rows = [{"prompt": "a", "image": "a.png"}]
    (source,) = load(parts.write_jsonl(tmp_path / "a.jsonl", rows)).train
    for data in (SECOND.data, b"half written"):
        file.write_bytes(data)
        with pytest.raises(UserError, match=r"line 1: the image a\.png has changed"):
            source[0]


def test_which_columns_are_images(tmp_path, caplog):
    (tmp_path / "a.png").write_bytes(FIRST.data)

    def first_task(row, **settings):
        return load(parts.write_jsonl(tmp_path / "a.jsonl", [row]), **settings).train[0][0]

    assert not first_task({"prompt": "a", "image": "python:3.12"}).images
    assert not first_task({"prompt": "a", "image": "gone.png"}, hidden_columns=["image"]).images
    assert not caplog.text
    assert not first_task({"prompt": "a", "photo": "a.png"}).images
    assert "does not see `photo`" in caplog.text
    task = first_task({"image": "a.png"}, prompt_template="Which digit?")
    assert (task.prompt, task.images) == ("Which digit?", (FIRST,))


def test_a_text_model_is_refused_before_it_trains(train, tmp_path):
    with pytest.raises(UserError, match="row 1 has an image, but .* takes only text"):
        train(data=[{"prompt": "a", "image": FIRST.data}])
    assert not (tmp_path / "run").exists()
