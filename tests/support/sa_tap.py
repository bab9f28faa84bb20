"""The MADs between the SA and a port, as logged by sa_tap.cpp inside OpenSM."""
import struct
import time
from collections import namedtuple

from . import mads, sa
from .lab import NODES
from .process import BUILD

SM = NODES["sm"]
ENTRY = struct.Struct("=HHI256s")
# `mad` is truncated to 256 bytes; `length` is the size of the complete message.
LogEntry = namedtuple("LogEntry", "is_from_sa length mad")
# The intervals are the shortest that jitter gives.
CHECK_INTERVAL, RENEWAL_INTERVAL, CACHE_TRAPS = 1.5, 22.5, 2


class SaTap:
    """Must be created before the lab's SM starts."""

    def __init__(self, lab):
        self.log = lab.directory / "sa-tap.log"
        self.log.touch()
        library = lab.directory / "libsa-tap.so"
        library.symlink_to((BUILD / "tests/libsa-tap.so").resolve(strict=True))
        lab.sm_env = {"SA_TAP_LOG": str(self.log),
                      "LD_PRELOAD": f"{library} {lab.get_node('sm').env['LD_PRELOAD']}"}


class Traffic:
    """The MADs between the SA and one port since construction.

    `local_guids` are the port's GUID and aliases. Each method rereads the log, so call it before
    the test sends its own queries from that port.
    """

    def __init__(self, tap, lid, local_guids):
        self._log, self._lid = tap.log, lid
        self._local_gids = {mads.make_gid(guid) for guid in local_guids}
        self._first_index = self._log.stat().st_size // ENTRY.size
        self._start_time = time.monotonic()

    def read_entries(self):
        with self._log.open("rb") as log:
            log.seek(self._first_index * ENTRY.size)
            data = log.read()
        entries = ENTRY.iter_unpack(data[:len(data) - len(data) % ENTRY.size])
        return [LogEntry(is_from_sa, length, mads.Mad.parse(raw))
                for is_from_sa, lid, length, raw in entries if lid == self._lid]

    def get_alias_checks(self):
        """Returns the service's queries that verify that its aliases are still registered."""
        return [entry.mad for entry in self.read_entries()
                if not entry.is_from_sa and self._is_alias_check(entry.mad)]

    def get_foreground_entries(self):
        """Returns the entries of both directions, excluding the service's periodic requests.

        At most the number expected for the elapsed time is excluded, so that fan-out is counted.
        """
        elapsed = time.monotonic() - self._start_time
        entries = self.read_entries()
        requests = [entry.mad for entry in entries if not entry.is_from_sa]
        checks = [mad.tid for mad in requests if self._is_alias_check(mad)]
        renewals = [mad.tid for mad in requests if mad.attribute == sa.INFORM_INFO]
        background_tids = {*checks[:2 + int(elapsed // CHECK_INTERVAL)],
                           *renewals[:CACHE_TRAPS * (1 + int(elapsed // RENEWAL_INTERVAL))]}
        return [entry for entry in entries
                if entry.mad.tid not in background_tids and not is_lab_library_query(entry.mad)]

    def get_requests(self):
        return [entry.mad for entry in self.get_foreground_entries()
                if not entry.is_from_sa and not entry.mad.method & mads.RESPONSE]

    def _is_alias_check(self, mad):
        """Matches a query for the port's GUIDInfoRecords, or for its path to itself or the SM."""
        record = mad.body[mads.SA_HEADER.size:]
        if mad.attribute == mads.GUID_RECORD:
            return (mad.method == mads.GET_TABLE and not is_lab_library_query(mad)
                    and record[:2] == self._lid.to_bytes(2, "big"))
        if (mad.attribute, mad.method) != (mads.PATH_RECORD, mads.GET):
            return False
        dgid, sgid, dlid, *_ = mads.PATH.unpack_from(record)
        is_to_sm = sa.format_gid(dgid) == mads.make_gid(SM.guid) or dlid == SM.lid
        is_loopback = sa.format_gid(dgid) in self._local_gids or dlid == self._lid
        return sa.format_gid(sgid) in self._local_gids and (is_loopback or is_to_sm)


def is_lab_library_query(mad):
    """Matches the lab library's alias query, which has no agent ID. A real adapter sends none."""
    return mad.attribute == mads.GUID_RECORD and not mad.tid >> 32 & 0xffff
