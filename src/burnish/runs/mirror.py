"""A copy of a run folder, in other storage. There too, a checkpoint counts only when it is whole.

Object stores cannot rename, so a checkpoint's stamp is written last and deleted first.
"""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from burnish.config.load import RUN_CONFIG, RUN_STAMP
from burnish.errors import BurnishError, UserError, first_line
from burnish.plugins.extras import import_extra
from burnish.runs.atomic import publishing
from burnish.runs.checkpoints import STAMP
from burnish.runs.formats import CHECKPOINTS, EVALS, METRICS, MODEL, ROLLOUTS, by_step, step_name
from burnish.runs.identity import Identity, read_identity

log = logging.getLogger(__name__)

_WHOLE = re.compile(rf"step-(\d{{6,}})/{re.escape(STAMP)}")
_TABLE = re.compile(r"step-(\d{6,})\.parquet")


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
            self.latest = max(self._steps(), default=0)
            """The newest step of which it has a whole checkpoint."""

    def identity(self) -> Identity:
        with self._trying("read", UserError), TemporaryDirectory() as folder:
            self._system.get_file(self._at(RUN_STAMP), f"{folder}/{RUN_STAMP}")
            return read_identity(Path(folder))

    def claim(self) -> None:
        """This shows at the start of a run whether the mirror can be written to."""
        with self._trying("write to", UserError):
            self._put(RUN_STAMP)

    def pull(self) -> None:
        """Bring the run folder up to the newest checkpoint, which comes last."""
        log.info("Fetching step %d from %s.", self.latest, self.url)
        tables = [f"{kind}/{name}" for kind in (ROLLOUTS, EVALS) for name in self._tables(kind)]
        for name in (RUN_STAMP, RUN_CONFIG, METRICS, *tables):
            with publishing(self._home / name) as partial, self._trying("read", BurnishError):
                self._system.get_file(self._at(name), str(partial))
        checkpoint = f"{CHECKPOINTS}/{step_name(self.latest)}"
        with publishing(self._home / checkpoint) as partial, self._trying("read", BurnishError):
            for name in self._files(checkpoint):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                self._system.get_file(self._at(f"{checkpoint}/{name}"), str(partial / name))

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
            self._put_folder(f"{CHECKPOINTS}/{step_name(step)}", last=STAMP)
            self.latest = step
            kept = {step_name(number) for number in (*self._steps()[-keep_last:], *keep)}
            for name in {file.partition("/")[0] for file in self._files(CHECKPOINTS)} - kept:
                if re.fullmatch(r"step-\d{6,}", name):
                    self._delete(f"{CHECKPOINTS}/{name}", first=STAMP)

    def push_model(self) -> None:
        with self._trying("write to", BurnishError):
            self._put(METRICS)
            self._put_folder(MODEL, last="config.json")

    def _refuse_if_taken(self) -> None:
        if "file" in self._system.protocol and Path(self._root).resolve() == self._home.resolve():
            raise UserError("`run.mirror` is the run folder itself. Choose another place.")
        if not self._system.exists(self._at(RUN_STAMP)) and (files := self._files("")):
            raise UserError(
                f"`run.mirror`: {self.url} is not a Burnish run, and holds {files[0]}. Choose an "
                "empty place."
            )

    def _steps(self) -> list[int]:
        found = map(_WHOLE.fullmatch, self._files(CHECKPOINTS))
        return sorted(int(match[1]) for match in found if match)

    def _tables(self, kind: str) -> list[str]:
        with self._trying("read", BurnishError):
            found = map(_TABLE.fullmatch, self._files(kind))
            return [match[0] for match in found if match and int(match[1]) <= self.latest]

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

    def _put_folder(self, folder: str, last: str) -> None:
        self._delete(folder, first=last)
        files = (path for path in (self._home / folder).rglob("*") if path.is_file())
        names = [path.relative_to(self._home / folder).as_posix() for path in files]
        for name in sorted(names, key=last.__eq__):
            self._put(f"{folder}/{name}")

    def _delete(self, folder: str, first: str) -> None:
        for name in sorted(self._files(folder), key=first.__ne__):
            self._system.rm_file(self._at(f"{folder}/{name}"))
        if "file" in self._system.protocol and self._system.exists(self._at(folder)):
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
