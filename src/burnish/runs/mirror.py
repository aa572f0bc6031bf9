"""A copy of a run folder in other storage.

Object stores cannot rename, so a folder counts as complete only if one file of it is there: a
checkpoint's manifest, or a model's `config.json`. That file is written last and deleted first.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from burnish.config.load import RUN_CONFIG, RUN_STAMP
from burnish.errors import BurnishError, UserError, first_line
from burnish.plugins.extras import import_extra
from burnish.runs import migrations
from burnish.runs.atomic import publishing, unused_name
from burnish.runs.formats import (
    CHECKPOINTS,
    DAMAGED,
    EVALS,
    METRICS,
    MODEL,
    ROLLOUTS,
    STEP_PATTERN,
    by_step,
    earlier_model_name,
    parse_stamped,
    step_name,
)
from burnish.runs.identity import Identity, identity_from
from burnish.runs.manifests import (
    CHECKPOINT_MANIFEST,
    MODEL_MANIFEST,
    Manifest,
    list_files,
    parse_manifest,
    read_manifest,
)

log = logging.getLogger(__name__)

_MODEL_CONFIG = "config.json"
_COMPLETE = re.compile(f"{STEP_PATTERN}/{re.escape(CHECKPOINT_MANIFEST)}")
_TABLE = re.compile(rf"{STEP_PATTERN}\.parquet")


class Mirror:
    def __init__(self, url: str, home: Path) -> None:
        """`home` is the run folder."""
        import fsspec

        self.url, self._home = url, home
        if url.startswith(("s3://", "s3a://")):
            import_extra("s3fs", "s3", f"`run.mirror`: {url}")
        with self._trying("use", UserError):
            options = {"use_listings_cache": False} if "://" in url else {}
            self._system, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
            self._root = root.rstrip("/")
            self._refuse_if_taken()
            self.latest = max(self.steps(), default=0)
            """The newest step of which it has a complete checkpoint."""
            self.has_model = self._system.exists(self._at(f"{MODEL}/{_MODEL_CONFIG}"))

    def steps(self) -> list[int]:
        """The steps of its complete checkpoints, in order."""
        with self._trying("read", UserError):
            found = map(_COMPLETE.fullmatch, self._files(CHECKPOINTS))
            return sorted(int(match[1]) for match in found if match)

    def trained_identity(self) -> Identity | None:
        """Its `run.json`, if it holds anything that a run has trained."""
        with self._trying("read", UserError):
            if not self._system.exists(self._at(RUN_STAMP)):
                return None
            origin = f"`run.mirror`: {self.url.rstrip('/')}/{RUN_STAMP}"
            fields = parse_stamped(self._system.cat_file(self._at(RUN_STAMP)), origin)
            identity = identity_from(fields, origin)
            trained = self.latest or (self.has_model and identity.steps) or self._files(ROLLOUTS)
            return identity if trained else None

    def pull_identity(self) -> None:
        self._get(RUN_STAMP)
        self._get(RUN_CONFIG)

    def pull_history(self) -> None:
        """Fetch the metrics and the tables."""
        for kind in (ROLLOUTS, EVALS):
            with self._trying("read", BurnishError):
                found = list(filter(None, map(_TABLE.fullmatch, self._files(kind))))
            for match in found:
                if int(match[1]) <= self.latest:
                    self._get(f"{kind}/{match[0]}")
        self._get(METRICS)

    def pull_checkpoint(self, step: int, target: Path) -> None:
        with self._trying("read", BurnishError):
            names = {*self._files(_checkpoint(step))}
            manifest = self._manifest(_checkpoint(step), CHECKPOINT_MANIFEST)
            # An earlier upload that was interrupted may have left other files.
            if manifest and migrations.lists_every_file(manifest.sha256):
                names &= {*manifest.sha256, CHECKPOINT_MANIFEST}
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                self._system.get_file(self._at(f"{_checkpoint(step)}/{name}"), str(target / name))

    def prepare_for_resume(self, step: int, finished: bool) -> None:
        """Prepare for a run that goes on after `step`. This also shows that it is writable.

        Its checkpoints of later steps have been found damaged, and are moved out of the way.
        """
        with self._trying("write to", UserError):
            for later in (number for number in self.steps() if number > step):
                kept = self._unused(f"{DAMAGED}/{step_name(later)}")
                self._move(_checkpoint(later), f"{kept}/{_checkpoint(later)}", CHECKPOINT_MANIFEST)
            self.latest = max(self.steps(), default=0)
            manifest = self._manifest(MODEL, MODEL_MANIFEST)
            # `push_model` checks a model that has no manifest.
            if not finished or (manifest and manifest.step != step):
                self._set_model_aside()
            self._put(RUN_STAMP)

    def push(self, step: int, keep_last: int, keep: Collection[int]) -> None:
        """Copy the run as far as the checkpoint of `step`, and only then delete old ones."""
        if step <= self.latest:
            return
        with self._trying("write to", BurnishError):
            for kind in (ROLLOUTS, EVALS):
                for number, file in by_step(self._home / kind, ".parquet").items():
                    if (self.latest or -1) <= number <= step:
                        self._put(f"{kind}/{file.name}")
            for name in (RUN_STAMP, RUN_CONFIG, METRICS):
                self._put(name)
            self._put_folder(_checkpoint(step), last=CHECKPOINT_MANIFEST)
            self.latest = step
            self._prune({*self.steps()[-keep_last:], *keep})

    def push_model(self) -> None:
        """Copy `model/`, unless the mirror already has it."""
        with self._trying("write to", BurnishError):
            self._put(RUN_STAMP)
            self._put(METRICS)
            local = read_manifest(self._home / MODEL / MODEL_MANIFEST)
            mirrored = self._manifest(MODEL, MODEL_MANIFEST)
            if self.has_model and local and not mirrored and self._has_weights(local):
                self._put(f"{MODEL}/{MODEL_MANIFEST}")
            elif not self.has_model or mirrored != local:
                self._set_model_aside()
                self._put_folder(MODEL, last=_MODEL_CONFIG)
                self.has_model = True

    def _has_weights(self, manifest: Manifest) -> bool:
        """Whether the weight files in the mirror's `model/` match `manifest`."""

        def checksum(name: str) -> str:
            with self._system.open(self._at(f"{MODEL}/{name}"), "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        present = self._files(MODEL)
        return all(name in present and checksum(name) == x for name, x in manifest.weights.items())

    def _refuse_if_taken(self) -> None:
        if "file" in self._system.protocol and Path(self._root).resolve() == self._home.resolve():
            raise UserError("`run.mirror` is the run folder itself. Choose another place.")
        if not self._system.exists(self._at(RUN_STAMP)) and (files := self._files("")):
            raise UserError(
                f"`run.mirror`: {self.url} is not a Burnish run, and holds {files[0]}. Choose an "
                "empty place."
            )

    def _prune(self, keep: Collection[int]) -> None:
        """Delete the old checkpoints whose steps are not in `keep`, but not a user's files in them.

        An interrupted upload has no manifest, so the newest checkpoint's file names stand in.
        """
        newest = list_files(self._home / _checkpoint(self.latest))
        names = {file.partition("/")[0] for file in self._files(CHECKPOINTS)}
        for match in filter(None, (re.fullmatch(STEP_PATTERN, name) for name in names)):
            if (step := int(match[1])) < self.latest and step not in keep:
                manifest = self._manifest(_checkpoint(step), CHECKPOINT_MANIFEST)
                written = {*(manifest.sha256 if manifest else newest), CHECKPOINT_MANIFEST}
                self._delete(_checkpoint(step), written, first=CHECKPOINT_MANIFEST)

    def _set_model_aside(self) -> None:
        if self.has_model:
            manifest = self._manifest(MODEL, MODEL_MANIFEST)
            kept = self._unused(earlier_model_name(manifest.step if manifest else None))
            self._move(MODEL, kept, _MODEL_CONFIG)
            self.has_model = False
            log.info("In %s, the earlier model is now in %s.", self.url, kept)

    def _manifest(self, folder: str, name: str) -> Manifest | None:
        if name not in (present := self._files(folder)):
            return None
        data = self._system.cat_file(self._at(f"{folder}/{name}"))
        return parse_manifest(data, f"{self.url}/{folder}/{name}", present)

    def _unused(self, name: str) -> str:
        return unused_name(name, lambda candidate: self._system.exists(self._at(candidate)))

    def _files(self, folder: str) -> list[str]:
        """By their paths within `folder`. A key that would lead out of it is none of ours."""
        start = self._at(folder).rstrip("/") + "/"
        names = (name.removeprefix(start) for name in self._system.find(start.rstrip("/")))
        paths = (PurePosixPath(name) for name in names if name and not name.endswith("/"))
        return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]

    def _put(self, name: str) -> None:
        if "file" in self._system.protocol:
            with publishing(Path(self._at(name))) as partial:
                self._system.put_file(str(self._home / name), str(partial))
        elif name == METRICS:  # it may grow while it is sent
            self._system.pipe_file(self._at(name), (self._home / name).read_bytes())
        else:
            self._system.put_file(str(self._home / name), self._at(name))

    def _get(self, name: str) -> None:
        with publishing(self._home / name) as partial, self._trying("read", BurnishError):
            self._system.get_file(self._at(name), str(partial))

    def _put_folder(self, folder: str, last: str) -> None:
        for name in sorted(list_files(self._home / folder), key=last.__eq__):
            self._put(f"{folder}/{name}")

    def _move(self, folder: str, target: str, marker: str) -> None:
        """`marker` is the file that says that the folder is complete."""
        if "file" in self._system.protocol:
            Path(self._at(target)).parent.mkdir(parents=True, exist_ok=True)
            Path(self._at(folder)).rename(self._at(target))
            return
        names = sorted(self._files(folder), key=marker.__eq__)
        for name in names:
            self._system.cp_file(self._at(f"{folder}/{name}"), self._at(f"{target}/{name}"))
        self._delete(folder, names, first=marker)

    def _delete(self, folder: str, names: Iterable[str], first: str) -> None:
        for name in sorted({*self._files(folder)} & {*names}, key=first.__ne__):
            self._system.rm_file(self._at(f"{folder}/{name}"))
        if "file" in self._system.protocol and not self._files(folder):
            self._system.rm(self._at(folder), recursive=True)

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _trying(self, verb: str, kind: type[BurnishError]) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each kind of storage has its own
            raise kind(f"`run.mirror`: cannot {verb} {self.url}: {first_line(error)}") from error


def _checkpoint(step: int) -> str:
    return f"{CHECKPOINTS}/{step_name(step)}"
