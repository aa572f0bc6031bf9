"""`run.mirror`: a copy of the run folder in other storage, such as S3.

Object stores cannot rename, so a folder counts as complete only if its marker file exists: a
checkpoint's manifest, or a model's `config.json`. The marker is written last and deleted first.

Object stores have no locks either, and a lock would outlive a preempted node. So each command
writes its own owner token once, and stops writing when it finds another token there.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from burnish.config.load import RUN_CONFIG, RUN_FILE
from burnish.config.schema import ModelConfig
from burnish.errors import BurnishError, UserError, first_line, import_extra
from burnish.runs import checkpoints, formats, migrations
from burnish.runs.atomic import atomic_output, unused_name
from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, MODEL_MANIFEST, FileManifest, list_files
from burnish.runs.formats import (
    CHECKPOINTS,
    DAMAGED,
    EVALS,
    IMAGES,
    LOADED_MODELS,
    METRICS,
    MODEL,
    ROLLOUTS,
    step_name,
)
from burnish.runs.identity import Identity, parse_identity
from burnish.runs.thumbnails import find_new_thumbnails

log = logging.getLogger(__name__)

_MODEL_CONFIG = "config.json"
_OWNER = "burnish-owner"


class Mirror:
    """Uploads the local `run_dir` to the fsspec location `url`, and downloads it for a resume.

    `loaded_models` are the folders in `loaded-models/` that the run starts from. `token` is the
    owner token that this command has already written, if it opens the mirror a second time.
    """

    def __init__(
        self, url: str, run_dir: Path, loaded_models: Collection[Path] = (), token: bytes = b""
    ) -> None:
        import fsspec

        self.url, self._run_dir = url, run_dir
        self._loaded_models, self.token = loaded_models, token
        if url.startswith(("s3://", "s3a://")):
            import_extra("s3fs", "s3", f"`run.mirror`: {url}")
        with self._wrap_errors("use", UserError):
            options = {"use_listings_cache": False} if "://" in url else {}
            self._fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
            self._root = root.rstrip("/")
            self._check_location()
            if token:
                self._check_token()
            self.latest = max(self.steps(), default=0)
            """The step of the mirror's newest complete checkpoint, or 0."""
            self.has_model = self._exists(f"{MODEL}/{_MODEL_CONFIG}")

    def steps(self) -> list[int]:
        """List the steps of the mirror's complete checkpoints, in order."""
        with self._wrap_errors("read", UserError):
            return self._list_steps(CHECKPOINTS, f"/{CHECKPOINT_MANIFEST}")

    def trained_identity(self) -> Identity | None:
        """Read the mirror's `run.json`. None if the mirror holds no results of training."""
        with self._wrap_errors("read", UserError):
            if not self._exists(RUN_FILE):
                return None
            origin = f"`run.mirror`: {self.url.rstrip('/')}/{RUN_FILE}"
            fields = formats.parse_stamped(self._fs.cat_file(self._path(RUN_FILE)), origin)
            identity = parse_identity(fields, origin)
            has_weights = self.latest or (self.has_model and identity.steps)
            return identity if has_weights or self._list_files(ROLLOUTS) else None

    def download(self, name: str) -> None:
        """Download one file into the run folder, atomically."""
        with atomic_output(self._run_dir / name) as partial, self._wrap_errors("read"):
            self._fs.get_file(self._path(name), str(partial))

    def pull_history(self) -> None:
        """Download the metrics, and the rollout and evaluation tables with their images."""
        with self._wrap_errors("read"):
            images = find_new_thumbnails(self._list_files(IMAGES), self._list_local_images())
        for name in images:
            self.download(f"{IMAGES}/{name}")
        for kind in (ROLLOUTS, EVALS):
            with self._wrap_errors("read"):
                steps = [step for step in self._list_steps(kind, ".parquet") if step <= self.latest]
            for step in steps:
                self.download(f"{kind}/{step_name(step)}.parquet")
        self.download(METRICS)

    def pull_checkpoint(self, step: int, target: Path) -> None:
        """Download the checkpoint of `step` into the folder `target`."""
        folder = _checkpoint_dir(step)
        with self._wrap_errors("read"):
            names = {*self._list_files(folder)}
            manifest = self._read_manifest(folder, CHECKPOINT_MANIFEST)
            # An earlier upload that was interrupted may have left other files.
            if manifest and migrations.lists_every_file(manifest.sha256):
                names &= {*manifest.sha256, CHECKPOINT_MANIFEST}
            self._download_files(folder, names, target)

    def pull_loaded_model(self, target: Path) -> None:
        """Download a saved model to its path `target` in `loaded-models/`, if the mirror has it.

        The download is atomic.
        """
        folder = name_loaded_model(target)
        with self._wrap_errors("read", UserError):
            names = self._list_files(folder)
        if names:
            log.info("Fetching %s from %s.", folder, self.url)
            with atomic_output(target) as partial, self._wrap_errors("read", UserError):
                self._download_files(folder, names, partial)

    def prepare_for_resume(self, step: int, finished: bool) -> None:
        """Take over the mirror for a run that resumes after `step`, and check that it is writable.

        Checkpoints of later steps were found to be damaged, so they are moved to `damaged/`.
        """
        with self._wrap_errors("write to", UserError):
            if "file" in self._fs.protocol:
                self._fs.makedirs(self._root, exist_ok=True)
            if not self.token:
                self.token = secrets.token_hex().encode()
                self._fs.pipe_file(self._path(_OWNER), self.token)
            for later in (number for number in self.steps() if number > step):
                kept = unused_name(f"{DAMAGED}/{step_name(later)}", self._exists)
                folder = _checkpoint_dir(later)
                self._move(folder, f"{kept}/{folder}", CHECKPOINT_MANIFEST)
            self.latest = max(self.steps(), default=0)
            manifest = self._read_manifest(MODEL, MODEL_MANIFEST)
            # A model with no manifest stays for now. `push_model` compares its weights later.
            if not finished or (manifest and manifest.step != step):
                self._set_model_aside()
            self._upload(RUN_FILE)

    def push(self, step: int, keep_last: int, keep: Collection[int]) -> None:
        """Upload the checkpoint of `step` with its metrics and tables, then prune older ones."""
        if step <= self.latest:
            return
        with self._wrap_errors("write to"):
            self._push_loaded_models()
            if images := self._list_local_images():
                for name in find_new_thumbnails(images, self._list_files(IMAGES)):
                    self._upload(f"{IMAGES}/{name}")
            for kind in (ROLLOUTS, EVALS):
                for number, file in formats.list_by_step(self._run_dir / kind, ".parquet").items():
                    if (self.latest or -1) <= number <= step:
                        self._upload(f"{kind}/{file.name}")
            for name in (RUN_FILE, RUN_CONFIG, METRICS):
                self._upload(name)
            self._upload_folder(_checkpoint_dir(step), last=CHECKPOINT_MANIFEST)
            self.latest = step
            self._prune({*self.steps()[-keep_last:], *keep})

    def push_model(self) -> None:
        """Upload `model/`, unless the mirror already has it."""
        with self._wrap_errors("write to"):
            self._upload(RUN_FILE)
            self._upload(METRICS)
            # If a callback stopped the run, its last evaluation may follow the checkpoint's upload.
            if (self._run_dir / (table := f"{EVALS}/{step_name(self.latest)}.parquet")).exists():
                self._upload(table)
            local = checkpoints.read_manifest(self._run_dir / MODEL / MODEL_MANIFEST)
            mirrored = self._read_manifest(MODEL, MODEL_MANIFEST)
            if self.has_model and local and not mirrored and self._has_weights(local):
                self._upload(f"{MODEL}/{MODEL_MANIFEST}")
            elif not self.has_model or mirrored != local:
                self._set_model_aside()
                self._upload_folder(MODEL, last=_MODEL_CONFIG)
                self.has_model = True

    def _push_loaded_models(self) -> None:
        """Upload the `loaded-models/` files that the mirror lacks. Those files never change."""
        for source in self._loaded_models:
            folder = name_loaded_model(source)
            for name in sorted({*list_files(source)} - {*self._list_files(folder)}):
                self._put(source / name, f"{folder}/{name}")

    def _download_files(self, folder: str, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(folder, name), str(target / name))

    def _list_local_images(self) -> list[str]:
        return [file.name for file in (self._run_dir / IMAGES).glob("*")]

    def _has_weights(self, manifest: FileManifest) -> bool:
        """Whether the weight files in the mirror's `model/` match `manifest`."""

        def checksum(name: str) -> str:
            with self._fs.open(self._path(MODEL, name), "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        present = self._list_files(MODEL)
        return all(name in present and checksum(name) == x for name, x in manifest.weights.items())

    def _check_location(self) -> None:
        """Refuse a location that is the run folder itself, or that holds something else."""
        if "file" in self._fs.protocol and Path(self._root).resolve() == self._run_dir.resolve():
            raise UserError("`run.mirror` is the run folder itself. Choose another place.")
        if self._exists(RUN_FILE):
            return
        if files := [name for name in self._list_files("") if name != _OWNER]:
            raise UserError(
                f"`run.mirror`: {self.url} is not a Burnish run, and holds {files[0]}. Choose an "
                "empty place."
            )

    def _check_token(self) -> None:
        if self._fs.cat_file(self._path(_OWNER)) != self.token:
            raise PermissionError("a command that started later has taken it over")

    def _prune(self, keep: Collection[int]) -> None:
        """Delete old checkpoints, except the steps in `keep`. Files that a user added stay.

        A checkpoint's manifest lists the files to delete. An interrupted upload has no manifest, so
        the file names of the newest local checkpoint are used instead.
        """
        newest = list_files(self._run_dir / _checkpoint_dir(self.latest))
        names = {file.partition("/")[0] for file in self._list_files(CHECKPOINTS)}
        for match in filter(None, (re.fullmatch(formats.STEP_PATTERN, name) for name in names)):
            if (step := int(match[1])) < self.latest and step not in keep:
                manifest = self._read_manifest(_checkpoint_dir(step), CHECKPOINT_MANIFEST)
                written = {*(manifest.sha256 if manifest else newest), CHECKPOINT_MANIFEST}
                self._delete(_checkpoint_dir(step), written, first=CHECKPOINT_MANIFEST)

    def _set_model_aside(self) -> None:
        if self.has_model:
            manifest = self._read_manifest(MODEL, MODEL_MANIFEST)
            name = formats.earlier_model_name(manifest.step if manifest else None)
            kept = unused_name(name, self._exists)
            self._move(MODEL, kept, _MODEL_CONFIG)
            self.has_model = False
            log.info("In %s, the earlier model is now in %s.", self.url, kept)

    def _read_manifest(self, folder: str, name: str) -> FileManifest | None:
        if name not in (present := self._list_files(folder)):
            return None
        data = self._fs.cat_file(self._path(folder, name))
        return checkpoints.parse_manifest(data, f"{self.url}/{folder}/{name}", present)

    def _exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def _list_steps(self, folder: str, suffix: str) -> list[int]:
        """List the steps for which `folder` has a file named after the step, plus `suffix`."""
        pattern = re.compile(formats.STEP_PATTERN + re.escape(suffix))
        return sorted(int(x[1]) for x in map(pattern.fullmatch, self._list_files(folder)) if x)

    def _list_files(self, folder: str) -> list[str]:
        """List the files under `folder` by relative path, skipping keys that would escape it."""
        start = self._path(folder).rstrip("/") + "/"
        names = (name.removeprefix(start) for name in self._fs.find(start.rstrip("/")))
        paths = (PurePosixPath(name) for name in names if name and not name.endswith("/"))
        return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]

    def _upload(self, name: str) -> None:
        self._put(self._run_dir / name, name)

    def _put(self, source: Path, name: str) -> None:
        self._check_token()
        if "file" in self._fs.protocol:
            with atomic_output(Path(self._path(name))) as partial:
                self._fs.put_file(str(source), str(partial))
        # Read the file first, because it may grow during the upload.
        elif name == METRICS:
            self._fs.pipe_file(self._path(name), source.read_bytes())
        else:
            self._fs.put_file(str(source), self._path(name))

    def _upload_folder(self, folder: str, last: str) -> None:
        for name in sorted(list_files(self._run_dir / folder), key=last.__eq__):
            self._upload(f"{folder}/{name}")

    def _move(self, folder: str, target: str, marker: str) -> None:
        """Move a folder. `marker` is the file whose presence means that the folder is complete."""
        self._check_token()
        if "file" in self._fs.protocol:
            Path(self._path(target)).parent.mkdir(parents=True, exist_ok=True)
            Path(self._path(folder)).rename(self._path(target))
            return
        names = sorted(self._list_files(folder), key=marker.__eq__)
        for name in names:
            self._fs.cp_file(self._path(folder, name), self._path(target, name))
        self._delete(folder, names, first=marker)

    def _delete(self, folder: str, names: Iterable[str], first: str) -> None:
        self._check_token()
        for name in sorted({*self._list_files(folder)} & {*names}, key=first.__ne__):
            self._fs.rm_file(self._path(folder, name))
        if "file" in self._fs.protocol and not self._list_files(folder):
            self._fs.rm(self._path(folder), recursive=True)

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, *parts])

    @contextmanager
    def _wrap_errors(self, verb: str, kind: type[BurnishError] = BurnishError) -> Iterator[None]:
        """Re-raise a storage error as the class `kind`, with "cannot `verb` URL" as its message."""
        try:
            yield
        except UserError:
            raise
        # Each kind of storage has its own exception types.
        except Exception as error:
            raise kind(f"`run.mirror`: cannot {verb} {self.url}: {first_line(error)}") from error


def find_loaded_models(model: ModelConfig) -> list[Path]:
    """Return the model, tokenizer and adapter paths in `model` that are under `loaded-models/`.

    That folder holds Burnish's saved copies of the models that were passed as Python objects.
    """
    paths = map(Path, filter(None, (model.name, model.tokenizer, model.lora.adapter)))
    return [path for path in paths if path.parent.parent.name == LOADED_MODELS]


def name_loaded_model(folder: Path) -> str:
    """Return `loaded-models/DIGEST/NAME`, the path of a saved in-memory model in a mirror."""
    return "/".join(folder.parts[-3:])


def _checkpoint_dir(step: int) -> str:
    return f"{CHECKPOINTS}/{step_name(step)}"
