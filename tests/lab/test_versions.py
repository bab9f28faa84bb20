"""madtun requires a service of its own version; a client that names no version accepts any."""
import json
import socket
import socketserver
import threading

import pytest

COMMANDS = [
    "status", "vf list", "vf show blue", "vf add red", "vf set green --rate 5", "vf del green",
    "vf export", "vf apply /dev/null", "vf wait blue", "reload", "connections", "groups", "stats",
    "top", "metrics", "trace", "trace --drops --last 1", "explain --vf blue sa get path", "cdi",
    "reach blue 4", "exec blue -- true", "ping blue", "doctor --probe", "pci list",
    "run -- true", "env blue",
]


def send_request(daemon, request):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(daemon.runtime_dir / "control.sock"))
        client.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(client.makefile().readline())


class VersionChangingProxy(socketserver.UnixStreamServer):
    """Forwards each request to the real service, with the client's version changed."""

    def __init__(self, daemon, runtime_dir):
        runtime_dir.mkdir()
        super().__init__(str(runtime_dir / "control.sock"), None)
        self.daemon, self.runtime_dir = daemon, runtime_dir

    def finish_request(self, client, _address):
        request = json.loads(client.makefile().readline())
        request["command"] = request["command"].replace("@", "@9")
        client.sendall(json.dumps(send_request(self.daemon, request)).encode() + b"\n")


@pytest.fixture
def proxy(lab, daemon, tmp_path):
    daemon.start_and_wait_active({"blue": {}})
    daemon.run_cli("vf", "add", "green", "--guid", "shared")
    with VersionChangingProxy(daemon, tmp_path / "proxy") as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_command_with_version_mismatch_prints_one_error_and_changes_nothing(daemon, proxy):
    version = daemon.run_cli("--version").stdout.split()[1]
    export = daemon.run_cli("vf", "export").stdout
    for command in COMMANDS:
        result = daemon.run_cli("--runtime-dir", proxy.runtime_dir, "--json", *command.split(),
                                check=False)
        assert (result.returncode, json.loads(result.stdout)["code"]) == (1, "unsupported"), command
        assert result.stderr == (
            f"madtun: version mismatch: madtund in {proxy.runtime_dir} is not this program's "
            f"version, {version}; restart the service (systemctl restart madtund)\n")
    assert daemon.run_cli("vf", "export").stdout == export


def test_request_without_version_is_executed_and_its_unknown_field_ignored(lab, daemon):
    """madtun-dra sends such requests, since it is deployed separately from the service."""
    daemon.start_and_wait_active({"blue": {}})
    reply = send_request(daemon, {"command": "vf add", "vf": "green", "future_field": [1]})
    assert reply["result"]["changes"][0]["change"] == "added"


def test_vfs_of_any_origin_have_same_json_fields(lab, daemon):
    daemon.start_and_wait_active({"blue": {}})
    daemon.run_cli("vf", "add", "green")
    daemon.run_cli("vf", "add", "red", "--guid", "0x0002c903aa000001")
    daemon.reload({"blue": {"guid": "0x0002c903aa000001"}})  # red becomes set_aside.
    for args in (["status"], ["vf", "list"]):
        vfs = json.loads(daemon.run_cli(*args, "--json").stdout)["vfs"]
        assert {vf["name"]: vf["origin"] for vf in vfs} == {
            "blue": "file", "green": "stored", "red": "stored"}
        assert vfs[-1]["reason"] == "set_aside"
        assert all(list(vf) == list(vfs[0]) for vf in vfs)
