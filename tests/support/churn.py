"""Connection churn on the echo wire: many long-lived connections, and short-lived ones."""
import json
import re
from pathlib import Path

from . import cm, mads, stored
from .echo import CLIENT
from .process import TIMEOUT_SECONDS, wait_until

LOCAL_LID, PEER_LID, PEER_GUID, PKEY = 2, 4, 0x0002c90300000401, 0x8001
GUIDS = {"holder": 0xaa0000, "churner": 0xaa0001}
PORT = "echo0/1"
ESTABLISHED = 4


def get_bytes_written(daemon):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1])


class Churn:
    """Starts the service, and waits until `connection_count` long-lived connections are stored."""

    def __init__(self, daemon, connection_count):
        self.daemon = daemon
        daemon.settings["max_memory_mib"] = 512  # The default limits one VF to 99,600 connections.
        daemon.start_and_wait_active({name: {"guid": hex(guid), "pkeys": [PKEY], "classes": ["cm"],
                                             "rate": "unlimited", "max_connections": 1_000_000}
                                      for name, guid in GUIDS.items()},
                                     {"echo": {"device": "echo0", "own_cm": True}})
        holder_client = daemon.get_vf_host("holder").spawn(CLIENT, "hold", 64, connection_count)
        wait_until(lambda: holder_client.stdout_text.endswith("\n"),
                   lambda: holder_client.stderr_text,
                   timeout=TIMEOUT_SECONDS + connection_count / 1000)
        assert json.loads(holder_client.stdout_text)["verified"] == connection_count, \
            holder_client.stdout_text
        wait_until(lambda: len(self._read_established("holder")) == connection_count,
                   "all connections to be stored")
        self.guest = cm.listen(daemon.get_vf_host("churner").open_peer())
        self._peer_ids = {}

    def _read_established(self, vf):
        return [record.bytes for record in stored.read_records(self.daemon, "connection", PORT)
                if record.vf == vf and record.bytes[1] == ESTABLISHED]

    def get_stored_indices(self):
        """Returns the indices of the short-lived connections that are stored as established."""
        return {int.from_bytes(record[8:12], "big") - 1
                for record in self._read_established("churner")}

    def connect(self, index):
        self.guest.send(cm.make_req(index + 1, mads.make_gid(GUIDS["churner"]),
                                    mads.make_gid(PEER_GUID),
                                    (LOCAL_LID, PEER_LID), PKEY), PEER_LID)
        self._peer_ids[index] = cm.parse_ids(cm.expect_message(self.guest, cm.REP).mad)[0]
        self.guest.send(cm.make_message(cm.RTU, index + 1, self._peer_ids[index]), PEER_LID)

    def disconnect(self, index):
        self.guest.send(cm.make_dreq(index + 1, self._peer_ids.pop(index), remote_qp=0), PEER_LID)
        cm.expect_message(self.guest, cm.DREP)
