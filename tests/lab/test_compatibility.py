"""This build loads every file that a release stored, and keeps the release's documented interfaces.

Each directory of tests/golden was written by one release, through tests/record_release.py. The
tests are black-box, so they hold for any storage format. A build may add, but never remove.
"""
import json
import mmap
import os
import re
import shutil
import socket
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from support import cm, frames, mads, release, sa
from support.lab import NODES
from support.process import BUILD, ROOT, wait_until
from support.release import load_json
from support.tenant import ACTIVE, GROUP_CREATED

HYP1, PEER = NODES["hyp1"], NODES["peer"]
PKEY = 0x8010  # Of every stored connection.
GOLDEN = ROOT / "tests/golden"

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="a VF's owner requires CAP_CHOWN")
requires_driver = pytest.mark.skipif(not (BUILD / "bin/madtun-dra").exists(),
                                     reason="./run test --cluster builds madtun-dra")
requires_ibsim_port = pytest.mark.not_on_kernel("the record has the node description of ibsim")


def for_records_with(name):
    """Runs a test once for each release whose record contains the file or directory `name`."""
    directories = sorted(path.parent for path in GOLDEN.glob(f"*/{name}"))
    assert directories, f"no record contains {name}"
    return pytest.mark.parametrize("record", directories, ids=lambda path: path.name)


@pytest.fixture(params=sorted(GOLDEN.iterdir()), ids=lambda path: path.name)
def record(request):
    """The directory of one release."""
    return request.param


@pytest.fixture
def upgraded_daemon(lab, daemon, record):
    """The SM is new, so each record that it receives comes from the stored files."""
    return release.start_from_record(daemon, record)


def restrict_keys(actual, expected):
    """Returns `actual` without the keys, at any depth, that `expected` lacks."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return actual
    return {key: restrict_keys(actual[key], expected[key]) for key in expected if key in actual}


def assert_same_rows(actual_rows, expected_rows, *ignored_keys):
    """Ignores the order of the rows, and any field that `expected_rows` lacks."""
    keys = [key for key in expected_rows[0] if key not in ignored_keys]
    assert sorted(json.dumps([row[key] for key in keys]) for row in actual_rows) \
        == sorted(json.dumps([row[key] for key in keys]) for row in expected_rows)


def get_groups(daemon):
    return json.loads(daemon.run_cli("groups", "--json").stdout)["groups"]


def get_guids(daemon):
    return {vf["name"]: vf["guid"] for vf in daemon.get_status()["vfs"]}


def wait_for_sa_records(observer, path):
    """Waits until the SA has exactly the members and services of the JSON file at `path`."""
    expected = [set(map(tuple, load_json(path)[key])) for key in ("members", "services")]

    def query_records():
        return [sa.query_members(observer), sa.query_services(observer)]
    wait_until(lambda: query_records() == expected, lambda: (query_records(), expected))


def wait_for_groups(daemon, path):
    expected = load_json(path)
    wait_until(lambda: sorted(group["state"] for group in get_groups(daemon))
               == sorted(group["state"] for group in expected), lambda: get_groups(daemon))
    assert_same_rows(get_groups(daemon), expected, "mlid")  # The new SM assigns the MLID.


def wait_for_report(daemon, vf_name, pkey, observer):
    """Verifies that the VF is subscribed to GROUP_CREATED."""
    subscriber, group = daemon.get_vf_host(vf_name).open_peer().listen(mads.SA,
                                                                       [sa.REPORT]), "ff15:1234::2"

    def is_report_delivered():
        assert observer.query_sa(sa.make_join(group, mads.make_gid(PEER.guid),
                                              create_pkey=pkey)).status == 0
        reports = [sa.parse_notice(arrival.mad)
                   for arrival in iter(lambda: subscriber.poll(50), None)]
        assert observer.query_sa(sa.make_leave(group, mads.make_gid(PEER.guid))).status == 0
        return (GROUP_CREATED, group) in reports
    wait_until(is_report_delivered, f"vf {vf_name} received a Report")


def has_guid(vf):
    return vf["state"] == "active" or vf["reason"] == "suspended"


def test_stored_vfs_keep_their_settings_guids_and_suspensions(upgraded_daemon, record):
    for name, expected in load_json(record / "vf-show.json").items():
        if not has_guid(expected):
            del expected["guid"]
        actual = json.loads(upgraded_daemon.run_cli("vf", "show", name, "--json").stdout)
        assert restrict_keys(actual, expected) == expected, name


@requires_root
def test_set_aside_vf_gets_its_stored_owner_when_reactivated(upgraded_daemon):
    upgraded_daemon.run_cli("vf", "set", "late", "--guid", "shared")
    status = os.stat(upgraded_daemon.wait_for("late", state="active")["socket"])
    assert (status.st_uid, status.st_gid) == (1234, 56)


@pytest.mark.parametrize("start_count", [1, 2])
def test_stored_records_are_registered_with_a_new_sa(lab, daemon, record, start_count):
    """The second start reads the files that this build wrote, in its own format."""
    observer = lab.get_node("peer").open_peer()
    stale_guid = int(load_json(record / "sa.json")["unwanted"], 16)
    expected_aliases = {int(vf["guid"], 16) for vf in load_json(record / "vf-show.json").values()
                        if has_guid(vf)} - {HYP1.guid}

    def query_aliases():
        return mads.parse_aliases(observer.query_sa(mads.make_guid_query(HYP1.lid)))

    def wait_for_registration():
        wait_until(lambda: query_aliases() == expected_aliases,
                   lambda: (query_aliases(), expected_aliases))
        wait_for_sa_records(observer, record / "sa.json")
    lab.get_node("hyp1").open_peer().query_sa(
        mads.make_guid_request(mads.SET, HYP1.lid, 9, stale_guid))
    assert query_aliases() == {stale_guid}
    release.start_from_record(daemon, record)
    wait_for_registration()
    if start_count == 2:
        daemon.stop()
        lab.restart_sm()
        daemon.start()
        wait_for_registration()

    wait_for_groups(daemon, record / "groups.json")
    assert_same_rows(daemon.get_connections(), load_open_connections(record), "age_seconds")
    wait_for_report(daemon, "blue", PKEY, observer)


@for_records_with("suspended.json")
def test_suspended_vfs_regain_their_sa_records_on_resume(lab, upgraded_daemon, record):
    observer = lab.get_node("peer").open_peer()
    wait_for_sa_records(observer, record / "sa.json")
    for name, vf in load_json(record / "vf-show.json").items():
        if vf["reason"] == "suspended":
            upgraded_daemon.run_cli("vf", "resume", name)
            upgraded_daemon.wait_for(name, state="active", guid=vf["guid"])
    wait_for_sa_records(observer, record / "sa-resumed.json")
    wait_for_report(upgraded_daemon, "amber", PKEY, observer)


@for_records_with("export.toml")
def test_export_recreates_its_vfs_on_an_empty_host(lab, daemon, record):
    daemon.start({}, tomllib.loads((record / "madtun.toml").read_text())["port"])
    daemon.run_cli("vf", "apply", record / "export.toml")
    expected = tomllib.loads((record / "export.toml").read_text())
    assert restrict_keys(tomllib.loads(daemon.run_cli("vf", "export").stdout), expected) == expected
    for name, vf in load_json(record / "vf-show.json").items():
        if vf["origin"] == "stored" and has_guid(vf):
            daemon.wait_for(name, state="active", guid=vf["guid"], pkeys=vf["pkeys"])


@for_records_with("agent")
def test_agent_registers_the_records_of_its_stored_file(lab, daemon, record):
    shutil.copytree(record / "agent", daemon.directory / "agent")
    release.restore_state(daemon, record / "agent").start().wait_for("blue", state="active")
    release.start_agent(daemon, "blue")
    wait_for_sa_records(lab.get_node("peer").open_peer(), record / "agent/sa.json")
    wait_for_groups(daemon, record / "agent/groups.json")
    daemon.wait_for("blue", subscriptions=2)


@requires_root
@for_records_with("libvirt")
@pytest.mark.parametrize("is_same_boot", [True, False])
def test_libvirt_hook_keeps_and_releases_the_vf_of_a_stored_note(lab, daemon, record, is_same_boot):
    """In the same boot, `prepare` keeps the VF. After a reboot, it deletes and recreates it."""
    directory = record / "libvirt"
    note = shutil.copytree(directory / "notes", daemon.directory / "notes") / "vm.json"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    note.write_text(note.read_text().replace(load_json(note)["boot"],
                                             boot_id if is_same_boot else boot_id[::-1]))
    release.restore_state(daemon, directory).start().wait_for("vm", state="active")
    assert get_guids(daemon) == load_json(directory / "guids.json")
    daemon.run_cli("vf", "set", "vm", "--window", "7")  # This is lost if the VF is recreated.

    release.run_libvirt_hook(daemon, ROOT, "prepare", (directory / "domain.xml").read_text())
    daemon.wait_for("vm", state="active", guid=load_json(directory / "guids.json")["vm"])
    settings = json.loads(daemon.run_cli("vf", "show", "vm", "--json").stdout)["asked"]
    assert (settings["window"] == 7) == is_same_boot
    release.run_libvirt_hook(daemon, ROOT, "release", (directory / "domain.xml").read_text())
    assert get_guids(daemon) == {} and not note.exists()


@requires_root
@requires_driver
@for_records_with("kubernetes")
def test_driver_deletes_only_the_stored_vf_whose_claim_is_gone(lab, daemon, record):
    directory = record / "kubernetes"
    for name in ("claims", "cdi"):
        shutil.copytree(directory / name, daemon.directory / name)
    claims = load_json(directory / "resource-claims.json")
    guids = load_json(directory / "guids.json")
    release.restore_state(daemon, directory).start().run_cli("vf", "wait", *guids)
    assert get_guids(daemon) == guids

    # The driver checks its VFs in the order of their names, and this one is the last.
    deleted_vf = "k8s-" + claims.pop("shared")["metadata"]["uid"]
    del guids[deleted_vf]
    release.start_kubernetes_driver(daemon, claims).wait_for(
        lambda: deleted_vf not in get_guids(daemon), f"it deleted {deleted_vf}")
    assert os.listdir(daemon.directory / "claims") == []
    assert all(vf["managed_by"].startswith("kubernetes:blue/") for vf in daemon.get_status()["vfs"])
    assert get_guids(daemon) == guids
    assert os.listdir(daemon.directory / "cdi") == [f"madtun-{name}.json" for name in guids]


def load_open_connections(record):
    return [row for row in load_json(record / "connections.json") if row["state"] != "closed"]


def parse_id(row, key):
    return int(row[key] or "0", 16)


class CmEndpoints:
    """The programs at both ends of the stored connections, restarted after the upgrade."""

    def __init__(self, lab, daemon, record):
        self.peers = {name: cm.listen(daemon.get_vf_host(name).open_peer())
                      for name in ("blue", "navy")}
        self.peers["peer"] = cm.listen(lab.get_node("peer").open_peer())
        wait_until(lambda: all(peer.get_port()["state"] == ACTIVE for peer in self.peers.values()))
        self.rows = load_open_connections(record)
        self.requests = load_json(record / "cm-requests.json")

    def send_mad(self, name, mad, lid, gid=None):
        peer = self.peers[name]
        peer.send(mad, lid, gid=gid, pkey_index=peer.get_port()["pkeys"].index(PKEY))

    def retransmit_req(self, row, transform=lambda mad: mad):
        """Resends the connection's REQ, and returns the MAD that the passive end received."""
        request = self.requests[row["service_id"]]
        mad = transform(mads.Mad.parse(bytes.fromhex(request["mad"])))
        self.send_mad(request["from"], mad, request["lid"], request["gid"])
        return cm.expect_message(self.peers[request["to"]], cm.REQ).mad

    def get_remote_connections(self, *states):
        rows = [row for row in self.rows if row["peer_lid"] == PEER.lid and row["state"] in states]
        assert {row["state"] for row in rows} == set(states)
        return rows

    def get_ends(self, row):
        """Returns (name, destination LID, (local ID, remote ID)) for the guest, then the peer."""
        guest_id, wire_id, peer_id = (parse_id(row, f"{end}_id")
                                      for end in ("guest", "wire", "peer"))
        return (row["vf"], PEER.lid, (guest_id, peer_id)), ("peer", HYP1.lid, (peer_id, wire_id))

    def exchange_message(self, sender, receiver, make_message):
        mad = make_message(*sender[2])
        self.send_mad(sender[0], mad, sender[1])
        assert cm.parse_ids(cm.expect_message(self.peers[receiver[0]], mad.attribute).mad) \
            == receiver[2][::-1]


@pytest.fixture
def endpoints(lab, upgraded_daemon, record):
    return CmEndpoints(lab, upgraded_daemon, record)


def make_drep(*ids):
    return cm.make_message(cm.DREP, *ids)


def get_connection_states(daemon):
    """Keyed by wire_id."""
    return {row["wire_id"]: row["state"] for row in daemon.get_connections()}


def test_retransmitted_req_matches_its_stored_connection(upgraded_daemon, endpoints):
    """Only the stored digest distinguishes a retransmitted REQ from a new one with the same ID."""
    for row in endpoints.rows:
        req = endpoints.retransmit_req(row)
        if row["role"] == "active":
            assert cm.parse_ids(req)[0] == parse_id(row, "wire_id"), row
    assert_same_rows(upgraded_daemon.get_connections(), endpoints.rows, "age_seconds")

    for row in endpoints.get_remote_connections("requested"):
        old_ids = get_connection_states(upgraded_daemon).keys()
        endpoints.retransmit_req(row, lambda mad: replace(mad, body=mad.body[:-1] + b"!"))
        assert get_connection_states(upgraded_daemon).keys() - old_ids, "a modified REQ is new"


@pytest.mark.parametrize("initiator_index", [0, 1], ids=["guest", "peer"])
def test_stored_connection_closes_on_dreq(upgraded_daemon, endpoints, initiator_index):
    for row in endpoints.get_remote_connections("established", "unconfirmed"):
        ends = endpoints.get_ends(row)
        initiator, responder = ends[initiator_index], ends[1 - initiator_index]
        endpoints.exchange_message(initiator, responder, cm.make_dreq)
        endpoints.exchange_message(responder, initiator, make_drep)
        assert get_connection_states(upgraded_daemon)[row["wire_id"]] == "closed"


def test_stored_connection_between_two_vfs_closes_on_dreq(upgraded_daemon, endpoints):
    rows = [row for row in endpoints.rows if row["peer_lid"] == HYP1.lid]
    initiator, responder = (
        (row["vf"], HYP1.lid, (parse_id(row, "guest_id"), parse_id(row, "peer_id")))
        for row in rows)
    endpoints.exchange_message(initiator, responder, cm.make_dreq)
    endpoints.exchange_message(responder, initiator, make_drep)
    states = get_connection_states(upgraded_daemon)
    assert [states[row["wire_id"]] for row in rows] == ["closed", "closed"]


def test_stored_cm_handshake_completes(upgraded_daemon, endpoints):
    for row in endpoints.get_remote_connections("requested", "replied", "closing"):
        row = {**row, **{key: row[key] or "0xc0000" for key in ("guest_id", "peer_id")}}
        ends = endpoints.get_ends(row)
        active, passive = ends if row["role"] == "active" else ends[::-1]
        if row["state"] == "closing":
            endpoints.exchange_message(passive, active, make_drep)
            assert get_connection_states(upgraded_daemon)[row["wire_id"]] == "closed"
            continue
        if row["state"] == "requested":
            endpoints.exchange_message(passive, active, cm.make_rep)
        endpoints.exchange_message(active, passive, lambda *ids: cm.make_message(cm.RTU, *ids))
        assert get_connection_states(upgraded_daemon)[row["wire_id"]] == "established"


def test_stored_connection_keeps_peer_qp_ca_guid_and_alternate_path(lab, endpoints):
    """`madtun connections` prints none of these, so the test observes their effects."""
    def get_passive_ends(vf, state):
        row, = (row for row in endpoints.get_remote_connections(state)
                if (row["vf"], row["role"]) == (vf, "passive"))
        return endpoints.get_ends(row)

    _, (_, _, (peer_id, _)) = get_passive_ends("blue", "requested")
    timeout_with_ca_guid = b"\x80\x10\0\4" + PEER.guid.to_bytes(8, "big")
    endpoints.send_mad("peer", cm.make_message(cm.REJ, peer_id, 0, timeout_with_ca_guid), HYP1.lid)
    assert cm.parse_ids(cm.expect_message(endpoints.peers["blue"], cm.REJ).mad)[0] == peer_id

    endpoints.peers["hyp2"] = lab.get_node("hyp2").open_peer()
    guest, peer = get_passive_ends("navy", "established")
    endpoints.exchange_message(("hyp2", *peer[1:]), guest, cm.make_dreq)

    endpoints.peers["navy"].kill()
    assert cm.parse_qpn(cm.expect_message(endpoints.peers["peer"], cm.DREQ).mad) == cm.QP


def test_released_configuration_keys_are_accepted(daemon, record):
    """Applies the changelog's upgrade step first: sm_key_file becomes sa_key_file."""
    daemon.config.write_text(re.sub(r"^sm_key_file\b", "sa_key_file",
                                    (record / "every-key.toml").read_text(), flags=re.M))
    (daemon.directory / "sm-key").write_text("0x1\n")
    assert daemon.host.run("madtund", "--check", "--config", daemon.config).returncode == 0


def read_capture(daemon, record, *options, check=True):
    return daemon.host.with_env(LD_PRELOAD="", TZ="UTC").run(
        "madtun", "trace", "--read", record / "trace.pcapng", *options, check=check)


def test_released_capture_decodes_identically(daemon, record):
    assert read_capture(daemon, record).stdout == (record / "trace.txt").read_text()
    lines = map(str.split, read_capture(daemon, record, "--verbose").stdout.splitlines())
    for line in (record / "trace-verbose.txt").read_text().splitlines():
        assert line.split() in lines  # This advances the iterator, so it also checks the order.
    texts = (read_capture(daemon, record, "--verbose", "--json").stdout,
             (record / "trace.jsonl").read_text())
    for actual, expected in zip(*map(release.parse_json_documents, texts), strict=True):
        assert restrict_keys(actual, expected) == expected


@for_records_with("flags.json")
def test_released_commands_keep_their_flags(daemon, record):
    for command, flags in load_json(record / "flags.json").items():
        if command != "madtun-dra":
            assert release.get_flags(daemon, command) >= set(flags), command
    assert daemon.run_cli("--version").stdout.startswith("madtun ")


@requires_driver
@for_records_with("flags.json")
def test_driver_keeps_its_flags(daemon, record):
    expected = load_json(record / "flags.json")["madtun-dra"]
    assert release.get_flags(daemon, "madtun-dra") >= set(expected)


@for_records_with("drop-reasons.json")
def test_released_drop_reasons_are_valid_trace_filters(daemon, record):
    read_capture(daemon, record, "--reason", ",".join(load_json(record / "drop-reasons.json")))
    assert read_capture(daemon, record, "--reason", "undefined", check=False).returncode == 2


@for_records_with("metrics.json")
def test_released_metrics_keep_their_types_and_labels(upgraded_daemon, record):
    release.generate_traffic(upgraded_daemon)
    actual = release.get_metric_schema(upgraded_daemon)
    expected = load_json(record / "metrics.json")
    assert actual["types"].items() >= expected["types"].items()
    for name, labels in expected["labels"].items():
        assert actual["labels"][name] >= set(labels), name


@for_records_with("commands.json")
def test_released_commands_keep_their_exit_statuses_and_json_fields(upgraded_daemon, record):
    """A field that was null may gain a value. Any other field keeps its types."""
    shutil.copy(record / "export.toml", upgraded_daemon.directory)
    release.generate_traffic(upgraded_daemon)
    for line, expected in load_json(record / "commands.json").items():
        actual = release.get_command_schema(upgraded_daemon, line)
        assert actual["status"] == expected["status"], line
        # The manual allows a later release to replace "failed" with a specific code.
        assert expected["code"] in (actual["code"], "failed"), line
        for path, types in expected["fields"].items():
            assert path in actual["fields"], (line, path)
            if types != ["null"]:
                assert actual["fields"][path] in (set(types), set(types) - {"null"}), (line, path)


class GuestReplay:
    """Replays a released guest's side of a tunnel, and compares the service's frames.

    Like that guest, it ignores unexpected commands, and bytes appended to a command.
    """

    def __init__(self, guest_socket):
        self.socket, self.buffer, self.descriptors = guest_socket, bytearray(), []

    def receive_payload(self, expected_command):
        while True:
            for command, payload in frames.pop_frames(self.buffer):
                if command == expected_command:
                    return payload
                assert command not in (frames.REFUSAL, release.NOTICE), payload
            data, descriptors, _, _ = socket.recv_fds(self.socket, 65536, 1)
            assert data, "the service closed the tunnel"
            self.buffer += data
            self.descriptors += descriptors

    def replay_steps(self, recording):
        """Returns the service's last payload."""
        payload = None
        for step in recording["steps"]:
            if "guest" in step:
                self.socket.sendall(bytes.fromhex(step["guest"]))
            for command, expected_hex in step.get("service", []):
                payload = self.receive_payload(command)
                assert payload.hex()[:len(expected_hex)] == expected_hex
        return payload


@pytest.fixture
def replay(upgraded_daemon):
    with frames.connect(upgraded_daemon, "blue") as guest_socket:
        yield GuestReplay(guest_socket)


@requires_ibsim_port
@for_records_with("tunnel-stream.json")
@pytest.mark.parametrize("name", ["stream", "stream-notices"])
def test_released_guest_queries_a_path_over_a_stream(upgraded_daemon, replay, record, name):
    replay.replay_steps(load_json(record / f"tunnel-{name}.json"))
    upgraded_daemon.wait_for("blue", attachments=1, listeners=1)


@requires_ibsim_port
@for_records_with("tunnel-shm.json")
@pytest.mark.parametrize("name", ["shm", "shm-notices"])
def test_released_guest_queries_a_path_over_shared_memory(upgraded_daemon, replay, record, name):
    recording = load_json(record / f"tunnel-{name}.json")
    replay.replay_steps(recording)
    upgraded_daemon.wait_for("blue", attachments=1, listeners=1)
    descriptor, = replay.descriptors
    with open(descriptor, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        assert len(memory) == recording["memory_size"]
        frames.Ring(memory, 0).write(list(map(bytes.fromhex, recording["to_service"])))
        replay.socket.sendall(frames.make_frame(frames.WAKE))
        response = wait_until(frames.Ring(memory, 1).read_fragments, "the response was in the ring")
    assert [fragment.hex() for fragment in response] == recording["to_guest"]


@requires_ibsim_port
@for_records_with("tunnel-cm.json")
@pytest.mark.parametrize("name", ["cm", "cm-notices"])
def test_released_cm_process_attaches(upgraded_daemon, replay, record, name):
    replay.replay_steps(load_json(record / f"tunnel-{name}.json"))
    upgraded_daemon.wait_for("blue", attachments=1)


@for_records_with("tunnel-verbs.json")
def test_released_verbs_hello_is_refused_by_vf_policy(replay, record):
    """The rest of this handshake requires a verbs device, which the lab lacks."""
    assert b"verbs" in replay.replay_steps(load_json(record / "tunnel-verbs.json"))
