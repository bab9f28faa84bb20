"""`madtun cdi --maintain`, as madtun-cdi.service runs it, in a mount namespace of its own."""
import json
import os
import socket
import socketserver
import threading
from pathlib import Path

import pytest

from support.host import Host
from support.process import BUILD, TIMEOUT_SECONDS

PKEYS = ("--pkeys", "0x8010")


class Maintainer:
    def __init__(self, daemon, **variables):
        if daemon.operator.run("unshare", "--mount", "true", check=False).returncode != 0:
            pytest.skip("this user cannot create a mount namespace")
        self.spec, self.mount_dir = daemon.directory / "cdi/madtun.json", daemon.directory / "mnt"
        self.process = daemon.operator.with_env(**variables).spawn(
            "unshare", "--mount", "madtun", "cdi", "--maintain", self.spec,
            "--mount-dir", self.mount_dir)
        self.host = Host(daemon.directory, daemon.operator.env, daemon,
                         ("nsenter", "--mount", f"--target={self.process.pid}"))

    def read_devices(self):
        try:
            return json.loads(self.spec.read_text())["devices"]
        except FileNotFoundError:
            return []

    def wait_for_devices(self, *names):
        self.process.wait_for(
            lambda: sorted(device["name"] for device in self.read_devices()) == sorted(names),
            f"a spec with the devices {names}")

    def get_mounted_path(self, name):
        """Returns the path under which this process sees the maintainer's mount."""
        return Path(f"/proc/{self.process.pid}/root{self.mount_dir}/vf/{name}")


def test_spec_tracks_vfs_across_service_restart(lab, daemon):
    maintainer = Maintainer(daemon)
    maintainer.process.wait_for(lambda: "is not running" in maintainer.process.stderr_text,
                                "the warning")
    daemon.start({})
    for name in ("blue", "red"):
        daemon.run_cli("vf", "add", name, *PKEYS)
    maintainer.wait_for_devices("blue", "red")
    assert str(daemon.runtime_dir) not in maintainer.spec.read_text()

    daemon.stop()
    daemon.start().run_cli("vf", "del", "red")
    daemon.run_cli("vf", "del", "blue")
    daemon.run_cli("vf", "add", "blue", *PKEYS)
    guid = daemon.wait_for("blue", state="active")["guid"]
    maintainer.wait_for_devices("blue")
    maintainer.process.wait_for((maintainer.get_mounted_path("blue") / "madtun.sock").exists,
                                "a mount of the new directory")
    directory = maintainer.read_devices()[0]["containerEdits"]["mounts"][0]["hostPath"]
    guest = maintainer.host.with_env(MADTUN_SOCKET=f"{directory}/madtun.sock")
    assert guid in guest.run("env", f"LD_LIBRARY_PATH={BUILD}/lib/madtun", "ibstat").stdout

    daemon.run_cli("vf", "del", "blue")
    maintainer.process.wait_for(lambda: not os.listdir(maintainer.mount_dir / "vf"), "no mounts")
    assert not maintainer.spec.exists()


def test_systemd_is_notified_only_after_spec_is_written(lab, daemon, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        monkeypatch.chdir(daemon.directory)  # The absolute path may exceed the size of sun_path.
        systemd.bind("notify")
        maintainer = Maintainer(daemon, NOTIFY_SOCKET="/proc/self/cwd/notify")
        maintainer.process.wait_for(lambda: "is not running" in maintainer.process.stderr_text,
                                    "the warning")
        with pytest.raises(BlockingIOError):
            systemd.recv(99, socket.MSG_DONTWAIT)
        daemon.start({"blue": {"pkeys": [0x8010]}})
        systemd.settimeout(TIMEOUT_SECONDS)
        assert systemd.recv(99) == b"READY=1"
        assert [device["name"] for device in maintainer.read_devices()] == ["blue"]


def test_symlink_in_place_of_vf_directory_is_never_mounted(lab, daemon):
    daemon.start({"blue": {"pkeys": [0x8010]}, "red": {"pkeys": [0x8020]}})
    maintainer = Maintainer(daemon)
    maintainer.wait_for_devices("blue", "red")
    (daemon.directory / "private").mkdir()
    (daemon.directory / "private/secret").touch()
    (daemon.runtime_dir / "vf/blue").rename(daemon.runtime_dir / "moved")
    (daemon.runtime_dir / "vf/blue").symlink_to(daemon.directory / "private")
    assert not (maintainer.get_mounted_path("blue") / "secret").exists()
    maintainer.wait_for_devices("red")
    assert not (maintainer.get_mounted_path("blue") / "secret").exists()


def test_invalid_names_and_paths_from_service_are_not_used(daemon):
    names = ["blue", "blue", "", "..", "../vf/blue", "a/../blue", "a,b", "a\nb", "absent"]
    vfs = [{"name": name, "socket": "/private/madtun.sock", "port": "ib", "rdma_cm": True}
           for name in names]
    reply = {"result": {"ports": [{"name": "ib", "device": "../../private"}], "vfs": vfs}}

    class MockService(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(json.dumps(reply).encode() + b"\n")
    for name in ("blue", "a", "a,b", "a\nb"):
        (daemon.runtime_dir / "vf" / name).mkdir(parents=True)
    server = daemon.enter_context(
        socketserver.UnixStreamServer(str(daemon.runtime_dir / "control.sock"), MockService))
    threading.Thread(target=server.serve_forever).start()
    daemon.callback(server.shutdown)

    maintainer = Maintainer(daemon)
    maintainer.wait_for_devices("blue")
    assert "private" not in maintainer.spec.read_text()
    assert os.listdir(maintainer.mount_dir / "vf") == ["blue"]
