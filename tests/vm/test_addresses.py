"""The service tracks the IP addresses of a RoCE port."""
import pytest

from support import vm


@pytest.mark.parametrize("keys, undo_command", [
    ({"gids": ["192.0.2.30"]}, "address del 192.0.2.30/32 dev wire0"),
    ({"gids": ["fd00::1:30"], "vlan": 100}, "address del fd00::1:30/128 dev wire0.100"),
    ({"gids": ["203.0.113.30"], "vlan": 400}, "link del wire0.400"),
], ids=["untagged", "ipv6-on-a-vlan", "new-vlan"])
def test_suggested_command_fixes_missing_address(daemon, host, keys, undo_command):
    daemon.start({"web": keys})
    status = daemon.wait_for("web", state="pending", reason="address_missing")
    assert status["detail"] in daemon.run_cli("status").stdout

    host.run("sh", "-ec", status["detail"].split("run: ")[1])
    status = daemon.wait_for("web", state="active")
    assert status["gids"] == [{"gid": keys["gids"][0], "vlan": keys.get("vlan")}]

    vm.run_ip_commands(host, undo_command)
    daemon.wait_for("web", state="pending", reason="address_missing")
