"""Installs this build's package over a release whose service is running with guests attached."""
import json

import pytest

from support.daemon import format_toml
from support.package import install_package
from support.process import BUILD
from support.tenant import VFS, Tenant

RELEASED_PACKAGES = list(BUILD.glob("released/build/madtun_*.deb"))


@pytest.mark.skipif(not RELEASED_PACKAGES, reason="./run test --upgrade builds the release")
def test_upgrade_keeps_guests_attached_and_preserves_stored_vfs(lab, service):
    def get_version():
        return service.host.run("dpkg-query", "-Wf", "${Version}", "madtun").stdout

    def get_stored_guids():
        return {vf["name"]: vf["guid"] for vf in json.loads(
            service.run_cli("vf", "list", "--json").stdout)["vfs"] if vf["origin"] == "stored"}
    install_package(service.host, *RELEASED_PACKAGES)
    service.config.write_text(format_toml({"vf": {"blue": VFS["blue"]}}))
    service.host.run("systemctl", "enable", "--now", "madtund")
    service.run_cli("vf", "add", "red", "--pkeys", "0x8020,0x7fff")
    service.run_cli("vf", "add", "green", "--guid", "shared")
    service.run_cli("vf", "suspend", "green")
    tenant = Tenant(lab, service).create_sa_state()
    tenant.expect_consistent_state()
    old_version, old_guids = get_version(), get_stored_guids()

    install_package(service.host, *BUILD.glob("madtun_*.deb"))
    service.host.run("dpkg", "--compare-versions", get_version(), "gt", old_version)
    assert f'version="{get_version()}"' in service.run_cli("metrics").stdout, \
        "madtund did not restart"
    # The tenant's processes still run the release's guest library, on their original descriptors.
    tenant.expect_consistent_state()
    assert get_stored_guids() == old_guids and old_guids.keys() == {"red", "green"}
    service.wait_for("green", reason="suspended")
    assert "madtun-pci" in service.host.run("systemctl", "show", "-p", "Wants", "madtund").stdout
    assert VFS["blue"]["guid"] in service.get_vf_host("blue").run("ibstat").stdout
