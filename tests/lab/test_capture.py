"""`madtun trace --write`, `--read` and `--verbose`, verified with tshark."""
import json
import signal
import subprocess
from dataclasses import replace

import pytest

from support import cm, mads
from support.lab import NODES
from support.process import TIMEOUT_SECONDS

HYP1, PEER = NODES["hyp1"], NODES["peer"]
BLUE = "0x0002c903aa000001"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff], "diagnostics": "read",
                "classes": ["cm", "0x05", "0x0a", "0x21"]}}
SECRET = bytes.fromhex("5ec2e75ec2e75ec2")


def run_tshark(capture, *options):
    return subprocess.run(["tshark", "-n", "-r", "-", *options], input=capture, check=True,
                          capture_output=True, timeout=TIMEOUT_SECONDS).stdout.decode().splitlines()


def send_refused_mad(daemon):
    daemon.get_vf_host("blue").open_peer().send_and_receive(mads.make_vendor_mad(mgmt_class=0x33),
                                                            PEER.lid)


def test_capture_is_dissected_by_tshark_and_read_back(lab, daemon):
    daemon.start_and_wait_active(VFS, {
        "ib": {"device": lab.get_node("hyp1").open_peer().get_port()["device"], "own_cm": True}})
    trace = daemon.start_trace("--write", "all.pcapng")
    blue, remote = daemon.get_vf_host("blue"), cm.listen(lab.get_node("peer").open_peer())
    blue.run("smpquery", "nodeinfo", PEER.lid)
    blue.run("smpquery", "-D", "portinfo", "0")
    blue.run("perfquery", PEER.lid, 1)
    guest = cm.listen(blue.open_peer())
    guest.query_sa(mads.make_node_query())
    guest.query_sa(mads.make_path_query(mads.make_gid(BLUE), mads.make_gid(PEER.guid)))
    request = cm.make_req(7, mads.make_gid(BLUE), mads.make_gid(PEER.guid), (HYP1.lid, PEER.lid),
                          0x8010, 0x77)
    guest.send(request, PEER.lid, gid=mads.make_gid(PEER.guid))
    received = cm.expect_message(remote, cm.REQ)
    cm.send_response(remote, received, cm.make_rep(9, cm.parse_ids(received.mad)[0]))
    cm.expect_message(guest, cm.REP)
    send_refused_mad(daemon)
    trace.wait_for(reason="class_not_allowed")
    trace.process.stop(signal.SIGINT)
    daemon.stop()

    live_records, capture = trace.get_records(), (daemon.directory / "all.pcapng").read_bytes()
    fields = ["_ws.malformed", "infiniband.mad.mgmtclass", "infiniband.cm.req.serviceid",
              "infiniband.grh.dgid", "frame.comment"]
    malformed, classes, services, gids, comments = zip(*(
        line.split("\t") for line in run_tshark(capture, "-Tfields", *(f"-e{f}" for f in fields))))
    assert malformed == ("",) * len(live_records)
    assert {int(text, 16) for text in classes if text} >= {0x01, 0x81, 0x03, 0x04, 0x07}
    assert [int(text, 16) for text in services if text] == [0x77]
    assert mads.make_gid(PEER.guid) in gids
    assert comments[0].startswith("vf blue: forward")
    assert comments[-1].startswith("vf blue: refuse class_not_allowed")

    def read_capture(*options):
        return daemon.run_cli("trace", "--read", "all.pcapng", *options).stdout
    assert list(map(json.loads, read_capture("--json").splitlines())) == live_records
    assert len(read_capture("--drops").splitlines()) == 1
    req, rep = (json.loads(line)["decoded"]
                for line in read_capture("--class", "cm", "--verbose", "--json").splitlines())
    assert (req["remote_gid"], req["ca_guid"]) == (mads.make_gid(PEER.guid), BLUE)
    assert (rep["local_id"], rep["qp"]) == ("0x00000009", "0x004242")
    assert ["dlid", str(PEER.lid)] in map(str.split,
                                          read_capture("--class", "sa", "-v").splitlines())


@pytest.fixture
def capture(lab, daemon):
    """A capture of two refusals, read from a pipe."""
    daemon.start_and_wait_active(VFS)
    send_refused_mad(daemon)
    send_refused_mad(daemon)
    return subprocess.run(
        ["madtun", "trace", "--runtime-dir", daemon.runtime_dir, "--drops", "--last", "9",
         "--write", "-"], env=daemon.host.with_env(LD_PRELOAD="").env, stdout=subprocess.PIPE,
        check=True, timeout=TIMEOUT_SECONDS).stdout


def test_invalid_capture_file_fails_with_one_line(daemon, capture):
    for content, record_count, expected_error in [
        (capture[:-9], 1, "is truncated"),
        (capture[:-1] + b"\xff", 1, "is damaged"),
        (capture.replace(b'"verdict"', b'"verdikt"'), 0, "damaged comment"),
        (capture.replace(b"madtun {", b"other: {"), 0, "not written by madtun"),
        (b"", 0, "is not a pcapng file"),
        (b"just some text, and no capture", 0, "is not a pcapng file"),
    ]:
        (daemon.directory / "bad").write_bytes(content)
        result = daemon.run_cli("trace", "--read", "bad", check=False)
        assert (result.returncode, len(result.stdout.splitlines())) == (1, record_count), \
            expected_error
        assert expected_error in result.stderr and result.stderr.count("\n") == 1


def test_keys_are_masked_in_output_and_capture(lab, daemon):
    def make_mad_with_secrets(mgmt_class, attribute, *offsets):
        raw = bytearray(256)
        for offset in offsets:
            raw[offset:offset + 8] = SECRET
        return mads.Mad(mgmt_class, 2, attribute, body=bytes(raw[24:]))
    bad_m_key = make_mad_with_secrets(0x01, 0x02, 88)
    bad_m_key = mads.Mad(0x01, 2, 0x02, body=bytes(40) + b"\x82\0\0\1\1\0" + bad_m_key.body[46:])
    secret_mads = [make_mad_with_secrets(0x01, 0x15, 24, 64), bad_m_key,
                   make_mad_with_secrets(0x03, 0x3b, 36, 56, 64),
                   make_mad_with_secrets(0x04, 0x12, 24), make_mad_with_secrets(0x05, 0x10, 24, 64),
                   make_mad_with_secrets(0x06, 0x10, 40),
                   make_mad_with_secrets(0x0a, 0x10, 24), make_mad_with_secrets(0x21, 0x12, 24, 64)]
    public = b"no secret"
    secret_mads = [replace(mad, body=mad.body[:-len(public)] + public) for mad in secret_mads]
    trace = daemon.start_and_wait_active(VFS).start_trace("--write", "keys.pcapng", "--verbose")
    guest = daemon.get_vf_host("blue").open_peer()
    for mad in secret_mads:
        guest.send(mad, PEER.lid)
    trace.process.wait_for(lambda: len(trace.get_records(direction="out")) == len(secret_mads),
                           "a trace record for each MAD")
    trace.process.stop(signal.SIGINT)
    capture = (daemon.directory / "keys.pcapng").read_bytes()
    assert min(trace.process.stdout_text.count(public.hex()), capture.count(public)) >= len(
        secret_mads)
    assert SECRET.hex() not in trace.process.stdout_text and SECRET not in capture
