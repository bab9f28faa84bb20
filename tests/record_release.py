"""MADTUN_BUILD=CHECKOUT/build python3 tests/record_release.py tests/golden/COMMIT

Runs the programs of a release, and records the files and interfaces that
tests/lab/test_compatibility.py requires of later builds. It needs root, curl, openssl, and a build
that includes madtun-dra. It takes over a minute, during which one connection becomes unconfirmed.
"""
import json
import mmap
import re
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from support import cm, frames, mads, release, sa, stored
from support.daemon import Daemon
from support.lab import NODES, Lab
from support.process import BUILD, TIMEOUT_SECONDS, wait_until

CHECKOUT = BUILD.parent
HYP1, HYP2, PEER = NODES["hyp1"], NODES["hyp2"], NODES["peer"]
PKEY = 0x8010
PORTS = {"ib": {"device": "ibsim0", "number": 1, "own_cm": True}}
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [PKEY, 0x7fff], "classes": ["cm", "0x32"],
                "diagnostics": "read"},
       "red": {"guid": "auto", "pkeys": [0x8020, 0x7fff]},
       "teal": {"guid": "sm"},
       "amber": {"guid": "auto", "pkeys": [PKEY, 0x7fff]},
       "plain": {"guid": "shared"}}
BLUE_GID = mads.make_gid(VFS["blue"]["guid"])
STORED_VFS = [
    "navy --guid auto --pkeys 0x8010,0x7fff",
    "ivory --guid auto --pkeys 0x8020,0x7fff",
    "green --port ib --guid 0002:c903:aa00:0003 --pkeys 0x8020,0x0010,7fff --sa open"
    " --diagnostics read --classes cm,0x32,0x33 --rate 1234 --window 12 --max-connections 345"
    " --max-groups 6 --max-services 7 --max-subscriptions 8 --verbs true --device-name mlx5_7",
    "web.1 --gids 198.51.100.10,fd00::1:10 --vlan 100 --rate unlimited --rdma-cm true",
    "trunk --gids 198.51.100.11 --vlans untagged,100,200 --sa tenant --diagnostics off",
]
# The configuration file later claims this GUID. The VF is then set aside, so a test that starts the
# service needs no privilege to apply `owner`.
SET_ASIDE_VF = "late --guid 0x0002c903aa000001 --owner 1234:56"
SUSPENDED_VFS = ("amber", "ivory")  # One from the configuration file, and one stored.
EVERY_KEY = """\
runtime_dir = "run"
state_dir = "state"
control_group = "root"
monitor_group = "root"
max_memory_mib = 512
history_mib = 64
cdi_file = "run/cdi/madtun.json"

[port.ib]
device = "mlx5_0"
number = 2
own_cm = true
path_cache = 30
sa_key_file = "sm-key"
busy_poll_us = 0

[port.eth]
device = "mlx5_1"
path_cache = "off"

[vf.blue]
port = "ib"
guid = "00:02:c9:03:aa:00:00:01"
pkeys = [0x8010, "0x0020", "7fff", 32816]
sa = "open"
diagnostics = "read"
classes = ["cm", "0x32", 0x33]
rate = "unlimited"
window = 1024
max_connections = 1000000
max_groups = 4096
max_services = 4096
max_subscriptions = 4096
verbs = true
device_name = "mlx5_0"
owner = "root:root"

[vf.teal]
port = "ib"
guid = "sm"

[vf.navy]
port = "ib"
guid = "0x0002c903aa000002"
pci = "0000:03:00.2"

[vf."web.1"]
port = "eth"
gids = ["198.51.100.10", "fd00::1:10"]
vlan = 4094
rate = 10000000
rdma_cm = true

[vf.trunk]
port = "eth"
gids = "198.51.100.11"
vlans = ["untagged", 100]
"""
# These run in order, on a service that was started from the recorded files.
COMMANDS = [line + " --json" for line in (
    "status", "vf list", "vf show green", "vf show web.1", "vf show trunk", "vf show late",
    "vf show ivory", "vf wait blue red", "vf wait trunk --timeout 0", "vf export", "cdi",
    "connections", "connections --vf blue", "groups", "groups --vf blue", "stats",
    "stats --vf red --watch --count 1", "top --count 1", "metrics", "doctor", "pci list",
    "pci apply --dry-run", "trace --drops --last 5", "trace --read trace.pcapng --verbose",
    "explain --vf blue sa get path --dgid fe80::2:c903:0:401",
    "explain --vf red smp get nodeinfo --lid 4", "reach blue 0x0002c90300000401",
    "reach blue 0x0002c90300000901", "ping blue --count 2 --interval 0",
    "vf add new --classes 0x0a", "vf add new", "vf set new --rate 10", "vf set new --window 0",
    "vf set blue --rate 10", "vf suspend new", "vf resume new", "vf del new",
    "vf apply export.toml --prune --dry-run", "reload", "vf show absent", "vf show",
    "status --absent", "status --runtime-dir absent")]
DOMAIN_XML = """\
<domain type="kvm">
  <name>guest</name>
  <uuid>5a1c0e52-7d0b-4c6e-9a55-000000000001</uuid>
  <metadata>
    <m:vf xmlns:m="urn:madtun:libvirt:1" name="vm" pkeys="0x8010,0x7fff" max_groups="7"/>
  </metadata>
  <seclabel type="static" model="dac"><label>+64055:+64055</label></seclabel>
</domain>
"""
CLAIM_DEVICES = {"alias": f"alias-{HYP1.guid:016x}-0", "shared": f"shared-{HYP1.guid:016x}-0"}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, default=sorted) + "\n")


def patch_body(mad, offset, data):
    return replace(mad, body=mad.body[:offset] + data + mad.body[offset + len(data):])


def get_gid(daemon, vf_name):
    return mads.make_gid(daemon.get_vf_status(vf_name)["guid"])


def copy_stored_files(source_directory, target_directory):
    """Copies all files but the empty lock file, and returns their names."""
    target_directory.mkdir(parents=True, exist_ok=True)
    return {shutil.copyfile(path, target_directory / path.name).name
            for path in source_directory.iterdir() if path.name != "lock"}


def save_state(daemon, output_directory):
    """Stops the service, and copies its configuration and every file of its state_dir."""
    daemon.stop()
    names = copy_stored_files(daemon.directory / "state", output_directory)
    assert names <= set(release.STATE_FILES), f"STATE_FILES lacks one of {names}"
    shutil.copyfile(daemon.config, output_directory / daemon.config.name)


class ConnectionFactory:
    """Advances CM connections to a given state. Each has a distinct service ID."""

    def __init__(self, lab, daemon):
        self.endpoints = {
            name: (cm.listen(daemon.get_vf_host(name).open_peer()), HYP1.lid, get_gid(daemon, name))
            for name in ("blue", "navy")}
        self.endpoints["peer"] = (cm.listen(lab.get_node("peer").open_peer()), PEER.lid,
                                  mads.make_gid(PEER.guid))
        self.requests = {}

    def create_connection(self, source, target, state, grh=False, transform=lambda req: req):
        active, slid, sgid = self.endpoints[source]
        passive, dlid, dgid = self.endpoints[target]
        service_id = len(self.requests) + 1
        active_id, passive_id = 0xa0000 + service_id, 0xb0000 + service_id
        req = cm.make_req(active_id, sgid, dgid, (slid, dlid), PKEY, service_id, b"private data")
        req = transform(patch_body(req, 16, struct.pack(">Q", PEER.guid)))
        address = {"lid": dlid, "gid": dgid if grh else None}
        self.requests[f"{service_id:#018x}"] = {"from": source, "to": target, **address,
                                                "mad": bytes(req).hex()}
        active.send(req, **address, pkey_index=active.get_port()["pkeys"].index(PKEY))
        req = cm.expect_message(passive, cm.REQ)
        if state == "requested":
            return
        if state == "closed":
            cm.send_response(passive, req,
                             cm.make_message(cm.REJ, passive_id, cm.parse_ids(req.mad)[0]))
            return cm.expect_message(active, cm.REJ)
        cm.send_response(passive, req, cm.make_rep(passive_id, cm.parse_ids(req.mad)[0]))
        rep = cm.expect_message(active, cm.REP)
        if state == "replied":
            return
        cm.send_response(active, rep, cm.make_message(cm.RTU, active_id, cm.parse_ids(rep.mad)[0]))
        cm.expect_message(passive, cm.RTU)
        if state == "closing":
            cm.send_response(active, rep, cm.make_dreq(active_id, cm.parse_ids(rep.mad)[0]))
            cm.expect_message(passive, cm.DREQ)

    def create_unconfirmed_connection(self, daemon):
        """With both of the REQ's timeouts at their minimum, the service waits 60 s for the RTU."""
        self.create_connection("peer", "blue", "replied",
                               transform=lambda req: patch_body(patch_body(req, 43, b"\0"),
                                                                47, b"\7"))
        wait_until(lambda: daemon.get_connections()[0]["state"] == "unconfirmed", "no RTU", 120)

    def create_other_connections(self):
        for state in ("requested", "replied", "established", "closing", "closed"):
            self.create_connection("blue", "peer", state)
            self.create_connection("peer", "blue", state)
        self.create_connection("blue", "navy", "established")
        self.create_connection("navy", "peer", "established", grh=True)
        alternate = struct.pack(">HH16s16s", HYP2.lid, HYP1.lid,
                                sa.pack_gid(mads.make_gid(HYP2.guid)),
                                sa.pack_gid(self.endpoints["navy"][2]))
        self.create_connection("peer", "navy", "established",
                               transform=lambda req: patch_body(req, 96, alternate))


def create_sa_records(guest, gid, pkey, service_id, join_state=1):
    for request in (sa.make_join(f"ff15:1234::{service_id:x}", gid, create_pkey=pkey),
                    sa.make_join(sa.make_broadcast_mgid(0x7fff), gid, state=join_state),
                    sa.make_service_request(service_id, gid, pkey), sa.make_subscription(66),
                    sa.make_subscription(67)):
        assert guest.query_sa(request).status == 0
    guest.query_sa(mads.make_path_query(gid, mads.make_gid(PEER.guid)))


def get_sa_records(observer):
    return {"members": sa.query_members(observer), "services": sa.query_services(observer)}


def record_state(lab, daemon, output_directory):
    # "deleted" gets the first GUID that an SM assigns, so a new SM offers no other VF's GUID first.
    initial_vfs = {"deleted": {"guid": "sm"}}
    daemon.start_and_wait_active(initial_vfs, PORTS)
    for args in STORED_VFS:
        daemon.run_cli("vf", "add", *args.split())
    daemon.run_cli("vf", "wait", "navy", "ivory", "green")
    (output_directory / "export.toml").write_text(daemon.run_cli("vf", "export").stdout)
    daemon.run_cli("vf", "add", *SET_ASIDE_VF.split())
    daemon.reload({**initial_vfs, **VFS}, PORTS)
    daemon.run_cli("vf", "wait", *VFS)
    connections = ConnectionFactory(lab, daemon)
    connections.create_unconfirmed_connection(daemon)

    trace = daemon.start_trace("--write", "trace.pcapng", "--own")
    for name, pkey, service_id, join_state in (("blue", PKEY, PKEY, 1), ("red", 0x8020, 0x8020, 3),
                                               ("amber", PKEY, 0xa, 1), ("ivory", 0x8020, 0xb, 1)):
        create_sa_records(daemon.get_vf_host(name).open_peer(), get_gid(daemon, name), pkey,
                          service_id, join_state)
    daemon.get_vf_host("blue").run("smpquery", "nodeinfo", PEER.lid)
    daemon.get_vf_host("blue").run("smpquery", "-D", "portinfo", "0")
    daemon.get_vf_host("blue").run("perfquery", PEER.lid, 1)
    observer = lab.get_node("hyp2").open_peer()
    records_when_resumed = get_sa_records(observer)
    for name in SUSPENDED_VFS:
        daemon.run_cli("vf", "suspend", name)
    wait_until(lambda: [len(records) for records in get_sa_records(observer).values()] == [4, 2],
               "the SA deleted the records of the suspended VFs")
    connections.create_other_connections()
    release.generate_traffic(daemon)
    trace.wait_for(reason="class_not_allowed")
    trace.process.stop(signal.SIGINT)
    shutil.copyfile(daemon.directory / "trace.pcapng", output_directory / "trace.pcapng")
    for name, options in {"trace.txt": [], "trace-verbose.txt": ["--verbose"],
                          "trace.jsonl": ["--verbose", "--json"]}.items():
        (output_directory / name).write_text(
            daemon.run_cli("trace", "--read", "trace.pcapng", *options).stdout)

    def get_vf_details(name):
        vf = json.loads(daemon.run_cli("vf", "show", name, "--json").stdout)
        return {key: vf[key] for key in ("origin", "state", "reason", "guid", "pkeys",
                                         "subscriptions", "asked")}
    names = {*VFS, *(args.split()[0] for args in (*STORED_VFS, SET_ASIDE_VF))}
    for file_name, value in {
            "vf-show": {name: get_vf_details(name) for name in sorted(names)},
            "connections": daemon.get_connections(),
            "cm-requests": connections.requests,
            "groups": json.loads(daemon.run_cli("groups", "--json").stdout)["groups"],
            "sa": {**get_sa_records(observer), "unwanted": daemon.get_vf_status("deleted")["guid"]},
            "sa-resumed": records_when_resumed}.items():
        write_json(output_directory / f"{file_name}.json", value)

    lab.stop_sm()  # Without an SM, the alias of "deleted" stays stored as pending release.
    daemon.reload(VFS, PORTS)
    wait_until(lambda: "" in stored.read_aliases(daemon).values(), "the pending release was stored")
    save_state(daemon, output_directory)


def relay_tunnel(listener, service):
    """Relays one guest's connection. Returns the (sender, bytes) steps, and any descriptors."""
    steps, descriptors = [], []
    with listener.accept()[0] as guest, suppress(ConnectionError):
        while True:
            sender = select.select([guest, service], [], [], TIMEOUT_SECONDS)[0][0]
            data, fds, _, _ = socket.recv_fds(sender, 65536, 1)
            if not data:
                break
            side, receiver = ("guest", service) if sender is guest else ("service", guest)
            if not steps or steps[-1][0] != side:
                steps.append((side, bytearray()))
            steps[-1][1].extend(data)
            descriptors += fds
            socket.send_fds(receiver, [data], fds)
    return steps, descriptors


def encode_step(side, data):
    """Keeps a guest's bytes verbatim. Of the service's frames, omits wakes and message texts."""
    if side == "guest":
        return {"guest": data.hex()}
    text_offsets = {frames.REFUSAL: 0, release.NOTICE: 8}
    return {"service": [[command, payload[:text_offsets.get(command)].hex()]
                        for command, payload in frames.pop_frames(data) if command != frames.WAKE]}


def record_handshake(daemon, name, run_guest, library="umad", **env):
    """Returns the recording of run_guest(host), where `host` preloads libmadtun-LIBRARY.so."""
    path = daemon.directory / name
    host = daemon.host.with_env(LD_PRELOAD=str(BUILD / f"lib/libmadtun-{library}.so"),
                                MADTUN_SOCKET=str(path), **env)
    with (socket.create_server(str(path), family=socket.AF_UNIX) as listener,
          frames.connect(daemon, "blue") as service, ThreadPoolExecutor() as pool):
        listener.settimeout(TIMEOUT_SECONDS)
        relay_future = pool.submit(relay_tunnel, listener, service)
        run_guest(host)
        steps, descriptors = relay_future.result()
    recording = {"steps": [encode_step(*step) for step in steps]}
    for descriptor in descriptors:
        memory = mmap.mmap(descriptor, 0)
        recording["memory_size"] = len(memory)
        for index, ring in enumerate(("to_service", "to_guest")):
            recording[ring] = [fragment.hex()
                               for fragment in frames.Ring(memory, index).read_fragments()]
    daemon.wait_for("blue", attachments=0)
    return recording


def record_handshakes(lab, daemon, output_directory):
    """Covers each transport and each size of hello. The lab has no device for verbs or RDMA-CM."""
    def listen_and_query_path(host):
        guest = host.open_peer().listen()
        assert not guest.register(0x33, [mads.GET])
        assert guest.query_sa(sa.make_path_query(mads.GET, BLUE_GID, mads.make_gid(PEER.guid),
                                                 pkey=PKEY)).records
        guest.close()

    def open_rdma_cm(host):
        host.run(sys.executable, "-IS", "-c", "open('/dev/infiniband/rdma_cm', 'r+b')", check=False)
    daemon.start_and_wait_active({"blue": VFS["blue"]}, PORTS)
    for name, run_guest, options in (
            ("shm", listen_and_query_path, {}),
            ("shm-notices", listen_and_query_path, {"MADTUN_DEBUG": "1"}),
            ("stream", listen_and_query_path, {"MADTUN_TRANSPORT": "stream"}),
            ("stream-notices", listen_and_query_path,
             {"MADTUN_TRANSPORT": "stream", "MADTUN_DEBUG": "1"}),
            ("verbs", lambda host: host.run("ibstat", check=False), {"MADTUN_TRANSPORT": "verbs"}),
            ("cm", open_rdma_cm, {"library": "rdmacm"}),
            ("cm-notices", open_rdma_cm, {"library": "rdmacm", "MADTUN_DEBUG": "1"})):
        write_json(output_directory / f"tunnel-{name}.json",
                   record_handshake(daemon, name, run_guest, **options))


def find_documented_names(page, pattern):
    return set(re.findall(pattern, (CHECKOUT / "docs" / page).read_text(), re.M))


def record_interface(lab, daemon, output_directory):
    """Also checks that the record covers the tables of the release's user docs."""
    release.start_from_record(daemon, output_directory)
    shutil.copy(output_directory / "export.toml", daemon.directory)
    commands = find_documented_names("reference/commands.md", r"^\| `([a-z ]+)` \|.*\| `madtun ")
    programs = ("madtund", "madtun-agent", "madtun-dra")
    write_json(output_directory / "flags.json", {
        command: release.get_flags(daemon, command)
        for command in (*programs, *(f"madtun {name}" for name in sorted(commands)))})

    release.generate_traffic(daemon)
    metrics = release.get_metric_schema(daemon)
    undefined = (find_documented_names("guide/monitoring.md", r"`(madtun_\w+)`")
                 - metrics["types"].keys())
    assert not undefined, f"no sample of {undefined}"
    write_json(output_directory / "metrics.json", metrics)

    uncovered = {name for name in commands - {"exec"}
                 if not any(line.startswith(name) for line in COMMANDS)}
    assert not uncovered, f"COMMANDS lacks {uncovered}"
    write_json(output_directory / "commands.json",
               {line: release.get_command_schema(daemon, line) for line in COMMANDS})

    reasons = (CHECKOUT / "docs/reference/drop-reasons.md").read_text().split("## Reasons")[1]
    write_json(output_directory / "drop-reasons.json", re.findall(r"^\| `(\w+)`", reasons, re.M))

    keys = find_documented_names("reference/configuration.md", r"^\| `(\w+)` \|") - {"sm_key_file"}
    uncovered = keys - set(re.findall(r"^\[?(\w+)", EVERY_KEY, re.M))
    assert not uncovered, f"EVERY_KEY lacks {uncovered}"
    (daemon.directory / "sm-key").write_text("0x1\n")
    for directory in (daemon.directory, output_directory):
        (directory / "every-key.toml").write_text(EVERY_KEY)
    daemon.host.run("madtund", "--check", "--config", "every-key.toml")


def record_agent(lab, daemon, output_directory):
    directory = output_directory / "agent"
    agent = release.start_agent(daemon.start_and_wait_active({"blue": VFS["blue"]}, PORTS), "blue")
    agent.wait_for((daemon.directory / "agent/agent.sock").exists, "its socket existed")
    daemon.wait_for("blue", attachments=1)
    guest = daemon.host.with_env(LD_PRELOAD=str(BUILD / "lib/libmadtun-umad.so"),
                                 MADTUN_SOCKET="agent/agent.sock").open_peer()
    wait_until(lambda: guest.get_port()["sm_lid"], "the guest had the port data")
    create_sa_records(guest, BLUE_GID, PKEY, service_id=0xc, join_state=3)
    path = daemon.directory / "agent/agent.sock.registrations"
    record_size = 8 + 256  # An expiry time and a MAD.
    wait_until(lambda: path.exists() and path.stat().st_size == 5 * record_size,
               "the agent stored 5 records")
    directory.mkdir()
    for source in (path, daemon.config):
        shutil.copyfile(source, directory / source.name)
    write_json(directory / "sa.json", get_sa_records(lab.get_node("peer").open_peer()))
    write_json(directory / "groups.json",
               json.loads(daemon.run_cli("groups", "--json").stdout)["groups"])


def record_libvirt_hook(lab, daemon, output_directory):
    directory = output_directory / "libvirt"
    release.run_libvirt_hook(daemon.start({}, PORTS), CHECKOUT, "prepare", DOMAIN_XML)
    guid = daemon.wait_for("vm", state="active")["guid"]
    (directory / "domain.xml").write_text(DOMAIN_XML)
    write_json(directory / "guids.json", {"vm": guid})
    save_state(daemon, directory)


def make_claim(uid, device):
    parameters = {"defaults": {"rate": 1000}, "namespaces": {"blue": {"pkeys": "0x8010,0x7fff"}}}
    return {"metadata": {"uid": uid}, "status": {
        "reservedFor": [{"resource": "pods", "name": "pod"}],
        "allocation": {"devices": {
            "results": [{"request": "vf", "driver": "madtun", "pool": release.NODE_NAME,
                         "device": device}],
            "config": [{"source": "FromClass",
                        "opaque": {"driver": "madtun", "parameters": parameters}}]}}}}


def prepare_claim(daemon, name, uid):
    """Calls NodePrepareResources as the kubelet does. curl supplies gRPC's HTTP/2."""
    def encode_field(number, value):  # A protobuf field of fewer than 128 bytes.
        return bytes([number << 3 | 2, len(value)]) + value
    message = encode_field(1, b"".join(encode_field(number, text.encode())
                                       for number, text in enumerate(("blue", uid, name), 1)))
    (daemon.directory / "request").write_bytes(struct.pack(">xI", len(message)) + message)
    daemon.host.with_env(LD_PRELOAD="").run(
        "curl", "--silent", "--show-error", "--noproxy", "*", "--http2-prior-knowledge",
        "--unix-socket", "registry/madtun.sock", "--header", "content-type: application/grpc",
        "--header", "te: trailers", "--data-binary", "@request",
        "http://localhost/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources")


def record_kubernetes_driver(lab, daemon, output_directory):
    directory = output_directory / "kubernetes"
    claims = {name: make_claim(f"2ba8a0a2-a191-4347-86ad-a1fdecf8778{index}", device)
              for index, (name, device) in enumerate(CLAIM_DEVICES.items())}
    driver = release.start_kubernetes_driver(daemon.start({}, PORTS), claims)
    for name, claim in claims.items():
        prepare_claim(daemon, name, claim["metadata"]["uid"])
    guids = {vf["name"]: vf["guid"] for vf in daemon.get_status()["vfs"] if vf["state"] == "active"}
    assert len(guids) == len(claims), driver.stderr_text
    driver.stop()
    (directory / "cdi").mkdir()
    for path in (daemon.directory / "cdi").iterdir():  # With the paths of an installed package.
        (directory / "cdi" / path.name).write_text(
            path.read_text().replace(str(daemon.runtime_dir), "/run/madtun")
            .replace(str(BUILD / "lib"), "/usr/lib/x86_64-linux-gnu"))
    write_json(directory / "resource-claims.json", claims)
    write_json(directory / "guids.json", guids)
    save_state(daemon, directory)


def main(output_directory):
    output_directory.mkdir(parents=True)
    for record in (record_handshakes, record_agent, record_libvirt_hook, record_kubernetes_driver,
                   record_state, record_interface):
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            lab = stack.enter_context(Lab(directory / "lab")).start()
            daemon = stack.enter_context(
                Daemon(directory / "hyp1", {**lab.get_node("hyp1").env, "TZ": "UTC"}))
            record(lab, daemon, output_directory)
        for path in filter(Path.is_file, output_directory.rglob("*")):
            for local_path in (directory, CHECKOUT):
                assert bytes(local_path) not in path.read_bytes(), f"{path} contains {local_path}"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
