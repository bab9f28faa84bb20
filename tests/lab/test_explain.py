"""`madtun explain` gives the same verdict as the router, and has no side effects."""
import json

from support import mads
from support.lab import NODES

PEER = NODES["peer"]
BLUE, RED = "0x0002c903aa000001", "0x0002c903aa000002"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff]},
       "red": {"guid": RED, "pkeys": [0x8020], "classes": ["0x32"], "diagnostics": "read"}}


def run_explain(daemon, vf, *args):
    return json.loads(daemon.run_cli("explain", "--json", "--vf", vf, *args).stdout)


def test_explain_returns_expected_verdict_without_side_effects(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    for args, last_check, reason in [
        (f"blue sa get path --dgid {mads.make_gid(PEER.guid)}", "content", None),
        ("blue SA GetTable PathRecord --pkey 0x8020", "content", "foreign_partition"),
        ("blue sa gettable node --lid 4", "content", "not_the_sm"),
        ("blue sa get node --pkey-index 2", "pkey", "bad_pkey_index"),
        ("blue sa set guidinfo", "class", "sa_write"),
        ("blue sa set mcmember --mgid ff12:401b:8010::1", "content", None),
        (f"blue sa set mcmember --sgid {mads.make_gid(RED)}", "content", "foreign_gid"),
        ("blue smp get nodeinfo", "content", None),
        ("blue 0x81 get portinfo", "content", None),
        ("blue smp set portinfo", "class", "fabric_write"),
        ("blue pma get portcounters", "content", "diagnostics_off"),
        ("red pma get portcounters", "content", None),
        ("blue cm req", "content", "cm_not_owned"),
        (f"blue cm req --dgid {mads.make_gid(RED)}", "content", None),
        ("blue vendor get", "class", "class_not_allowed"),
        ("red vendor get --lid 0xc000", "destination", "bad_destination"),
        ("red vendor get", "content", None),
    ]:
        result = run_explain(daemon, *args.split())
        assert (result["steps"][-1]["check"], result["reason"]) == (last_check, reason), args
        assert bool(result["later"]) == (reason is None)

    counters = json.loads(daemon.run_cli("stats", "--json").stdout)["counters"]
    assert {row["owner"] for row in counters} == {"service"}
    assert daemon.get_connections() == []
    assert daemon.run_cli("trace", "--drops", "--last", 9).stdout == ""
    daemon.get_vf_host("red").open_peer().query_sa(mads.make_node_query())
    assert trace.wait_for()["attribute"] == "NodeRecord"


def test_raw_mad_gets_same_verdict_as_when_sent(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    guest = daemon.get_vf_host("blue").open_peer()
    for mad in (mads.make_node_query(), mads.make_guid_request(2, 2, 5), mads.make_vendor_mad()):
        record_count = len(trace.get_records(direction="out"))
        guest.query_sa(mad)
        traced = trace.process.wait_for(lambda: trace.get_records(direction="out")[record_count:],
                                        "the trace record")[0]
        (daemon.directory / "raw").write_bytes(bytes(mad))
        (daemon.directory / "hex").write_text(bytes(mad).hex(" ") + "\n")
        for source in (("--hex", bytes(mad).hex()), ("--file", "raw"), ("--file", "hex")):
            result = run_explain(daemon, "blue", *source)
            assert (result["verdict"], result["reason"]) == (traced["verdict"], traced["reason"])
    assert run_explain(daemon, "blue", "--hex", "0103")["reason"] == "malformed"


def test_text_output_names_setting_and_later_checks(lab, daemon):
    daemon.start_and_wait_active(VFS)
    assert "remedy: Set `diagnostics`" \
        in daemon.run_cli("explain", "--vf", "blue", "pma", "get").stdout
    assert "later: The answer is filtered" in daemon.run_cli(
        "explain", "--vf", "blue", "sa", "gettable", "node").stdout
    result = daemon.run_cli("explain", "--vf", "green", "pma", "get", check=False)
    assert result.returncode == 1 and "there are blue, red" in result.stderr


def test_usage_error_is_reported_without_service(daemon):
    for args, expected_error in [("sa get path", "--vf"), ("--vf a", "CLASS"),
                                 ("--vf a x get", '"x"'),
                                 ("--vf a sa get pat", "path, "), ("--vf a --hex 0g", '"0g"'),
                                 ("--vf a sa get path --dgid 5", '"5"')]:
        result = daemon.run_cli("explain", *args.split(), check=False)
        assert result.returncode == 2 and expected_error in result.stderr, args
