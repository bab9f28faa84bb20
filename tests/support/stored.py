"""Readers for a service's state.db."""
import shutil
import sqlite3
import tempfile
from collections import namedtuple
from contextlib import closing
from pathlib import Path

from .process import wait_until

Record = namedtuple("Record", "vf bytes")


def get_state_path(daemon):
    return daemon.directory / "state/state.db"


def read_records(daemon, kind, port="ibsim0/1"):
    """Reads from a copy, because a running service has an exclusive lock on the database."""
    def get_file_versions():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size)
                for path in (get_state_path(daemon), get_state_path(daemon).with_suffix(".db-wal"))
                if path.is_file()}

    def try_read_copy():
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                versions = get_file_versions()
                if get_state_path(daemon) not in versions:
                    return [[]]
                for path in versions:
                    shutil.copy(path, temporary_directory)
                if get_file_versions() != versions:
                    return None
            except FileNotFoundError:
                return None
            with closing(sqlite3.connect(Path(temporary_directory) / "state.db")) as database:
                database.execute("PRAGMA synchronous = OFF")
                return [list(map(Record._make, database.execute(
                    "SELECT vf, bytes FROM records WHERE port = ? AND kind = ?", (port, kind))))]
    return wait_until(try_read_copy, "a consistent copy of state.db")[0]


def read_aliases(daemon, port="ibsim0/1"):
    """Returns a dict from GUID to VF name. The name is empty if the GUID is pending release."""
    return {f"0x{record.bytes[:8].hex()}": record.vf
            for record in read_records(daemon, "alias", port) if any(record.bytes[:8])}
