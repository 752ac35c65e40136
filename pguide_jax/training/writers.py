"""The log of one stage, as JSON Lines and for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from pguide_jax import hosts
from pguide_jax.errors import FULL_DISK_HINT, wrap_errors

_FLUSH_SECONDS = 10


class LogWriter:
    """The interface of a stage's log. This base class writes no files."""

    def __init__(self) -> None:
        self._latest_scalars: dict[int, dict[str, float]] = {}

    def get_scalars(self, step: int) -> dict[str, float]:
        """Return the scalars that have been written at `step`, which must be the current step."""
        return dict(self._latest_scalars.get(step, {}))

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Record `values` at `step`, as one JSON line and as TensorBoard scalars."""
        values = {name: float(value) for name, value in values.items()}
        self._latest_scalars = {step: self.get_scalars(step) | values}
        self._store_scalars(step, values)

    def write_image(self, step: int, name: str, image: UInt8[np.ndarray, "h w c"]) -> None:
        """Record `image` at `step`, under the TensorBoard tag `name`."""

    def write_text(self, name: str, text: str) -> None:
        """Write `text` to `<name>.txt` in the log directory."""

    def close(self) -> None:
        """Flush and close the files."""

    def _store_scalars(self, step: int, values: Mapping[str, float]) -> None:
        pass


class FileLogWriter(LogWriter):
    """A log in `directory` that resumes at `first_step`, and drops the entries of later steps."""

    def __init__(self, directory: Path, first_step: int) -> None:
        super().__init__()
        self._directory = directory
        self._flush_time = 0.0
        with self._wrap_write_errors():
            directory.mkdir(parents=True, exist_ok=True)
            # `SummaryWriter` writes on a thread, and blocks forever if a full disk kills it.
            # The path is absolute, since text before a colon could be parsed as a URL scheme.
            self._events = EventsWriter(str(directory.resolve() / "events"))
            self._write_event(first_step + 1, session_log=SessionLog(status=SessionLog.START))
            self._metrics_file = (directory / "metrics.jsonl").open("a+b", buffering=0)
            self._metrics_file.seek(0)
            self._metrics_file.truncate(_find_resume_offset(self._metrics_file.read(), first_step))

    def _store_scalars(self, step: int, values: Mapping[str, float]) -> None:
        with self._wrap_write_errors():
            self._metrics_file.write(json.dumps({"step": step, **values}).encode() + b"\n")
            for name, value in values.items():
                self._write_event(step, summary=summary.scalar(name, value))
            self._flush_if_due()

    def write_image(self, step: int, name: str, image: UInt8[np.ndarray, "h w c"]) -> None:
        with self._wrap_write_errors():
            self._write_event(step, summary=summary.image(name, image, dataformats="HWC"))

    def write_text(self, name: str, text: str) -> None:
        with self._wrap_write_errors():
            (self._directory / f"{name}.txt").write_text(text + "\n", encoding="utf-8")

    def close(self) -> None:
        # If its flush fails, tensorboardX leaves the file open, to fail again in its finalizer.
        with self._wrap_write_errors(), contextlib.closing(self._events._py_recordio_writer):
            self._metrics_file.close()
            self._events.close()

    def _wrap_write_errors(self) -> contextlib.AbstractContextManager[None]:
        return wrap_errors(f"Cannot write the log in {self._directory}", FULL_DISK_HINT)

    def _write_event(self, step: int, **content: object) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))

    def _flush_if_due(self) -> None:
        if time.monotonic() - self._flush_time > _FLUSH_SECONDS:
            self._events.flush()
            self._flush_time = time.monotonic()


def create_log_writer(directory: Path, first_step: int) -> LogWriter:
    """Return a `FileLogWriter` on the first host, and a writer without files on the others."""
    if hosts.get_host_index() > 0:
        return LogWriter()
    return FileLogWriter(directory, first_step)


def _find_resume_offset(content: bytes, step: int) -> int:
    """Return the byte length of the complete JSON lines up to and including `step`."""
    offset = 0
    with contextlib.suppress(ValueError):  # A crash can leave arbitrary bytes at the end.
        for line in content.splitlines(keepends=True):
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            offset += len(line)
    return offset
