"""Listings and changes stay correct with thousands of VFs, although they run in time slices."""
import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.echo import CLIENT, EchoDaemon, make_numbered_vfs
from support.process import wait_until


@pytest.fixture
def echo_daemon(tmp_path):
    with EchoDaemon(tmp_path) as daemon:
        yield daemon


def make_shared_vfs(prefix, count, **keys):
    return {f"{prefix}{n}": {"guid": "shared", **keys} for n in range(count)}


def run_json(daemon, *args):
    return json.loads(daemon.run_cli(*args, "--json", check=False).stdout)


def list_vf_names(daemon, *args):
    return [vf["name"] for vf in run_json(daemon, *args)["vfs"]]


def list_socket_vfs(daemon):
    return {path.parent.name for path in daemon.runtime_dir.glob("vf/*/madtun.sock")}


def test_adding_and_removing_4000_vfs_keeps_other_vf_working(echo_daemon):
    initial_vfs = make_numbered_vfs(1)
    ping = echo_daemon.start_and_wait_active(initial_vfs).host.with_env(
        MADTUN_RUNTIME_DIR=str(echo_daemon.runtime_dir)).spawn(
            "madtun", "ping", "vf0", "--count", 1 << 30, "--interval", 0.01, "--timeout", 30)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    all_vfs = make_shared_vfs("idle", 4000) | initial_vfs
    echo_daemon.reload(all_vfs)
    assert list_socket_vfs(echo_daemon) == set(all_vfs)
    assert list_vf_names(echo_daemon, "vf", "list") == list(all_vfs)
    assert json.loads(
        echo_daemon.get_vf_host("vf0").run(CLIENT, "echo", 4, 100).stdout)["verified"] == 100
    echo_daemon.run_cli("ping", "idle3999", "--count", "1")
    echo_daemon.reload(initial_vfs)
    assert list_vf_names(echo_daemon, "status") == ["vf0"]
    assert [path.name for path in (echo_daemon.runtime_dir / "vf").iterdir()] == ["vf0"]
    assert ping.stop(signal.SIGINT) == 0, ping.stdout_text


def test_listing_during_reloads_has_each_permanent_vf_once(echo_daemon):
    ports = {name: {"device": name} for name in ("a", "b")}
    permanent_vfs = make_shared_vfs("lasting", 300, port="a")
    configurations = [make_shared_vfs("x", 300, port="a") | permanent_vfs,
                      permanent_vfs | make_shared_vfs("x", 300, port="b"), permanent_vfs]
    echo_daemon.start(configurations[0], ports)

    def reload_repeatedly():
        for vfs in configurations[1:] + configurations * 2:
            echo_daemon.reload(vfs, ports)
    with ThreadPoolExecutor() as pool:
        future, is_last = pool.submit(reload_repeatedly), False
        while not is_last:
            is_last = future.done()
            doctor_names = [finding["subject"].removeprefix("vf ")
                            for finding in run_json(echo_daemon, "doctor")["findings"]
                            if finding["check"] == "identity"]
            for names in (list_vf_names(echo_daemon, "status"),
                          list_vf_names(echo_daemon, "vf", "list"), doctor_names):
                assert len(set(names)) == len(names) and set(names) >= set(permanent_vfs)
        future.result()
    assert list_socket_vfs(echo_daemon) == set(permanent_vfs)


def test_paged_connection_list_has_each_connection_once(echo_daemon):
    vfs = {name: {**keys, "max_connections": 3000} for name, keys in make_numbered_vfs(3).items()}
    echo_daemon.start_and_wait_active(vfs, {"echo": {"own_cm": True}})
    with ExitStack() as exit_stack:
        for name in vfs:
            client = echo_daemon.get_vf_host(name).spawn(CLIENT, "cm", 16, 1 << 40)
            echo_daemon.wait_for(name, connections=3000)
            exit_stack.enter_context(client.pause())

        def do_counts_match():
            """A closed connection can expire between the two commands."""
            rows = echo_daemon.get_connections()
            assert len({row["wire_id"] for row in rows}) == len(rows) > 4096
            counts = {vf["name"]: vf["connections"] for vf in echo_daemon.get_status()["vfs"]}
            return Counter(row["vf"] for row in rows) == Counter(counts)
        wait_until(do_counts_match, "the connection list to match the status counts")
        assert {row["vf"] for row in echo_daemon.get_connections("--vf", "vf2")} == {"vf2"}
