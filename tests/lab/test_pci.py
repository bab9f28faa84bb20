"""Tests of a PCI-backed VF that need no real function. tests/pci has the others."""
from xml.etree import ElementTree

from support import mads, sa
from support.doctor import get_findings_by_check
from support.lab import NODES

ABSENT_ADDRESS = "fffe:fd:1c.7"
GUID = NODES["blue1"].guid  # Known to the SM, like the GUID of a real function.
BLUE = {"pci": ABSENT_ADDRESS, "guid": f"{GUID:#018x}", "pkeys": [0x8010, 0x7fff],
        "diagnostics": "read"}


def test_vf_with_missing_function_still_supports_diagnostics(lab, daemon):
    daemon.start({"blue": BLUE})
    status = daemon.wait_for("blue", state="down", reason="function_missing")
    assert (status["pci"], status["guid"], status["sa_confirmed"]) == (ABSENT_ADDRESS, BLUE["guid"],
                                                                       False)
    assert get_findings_by_check(daemon)["function"]["detail"] == f"{ABSENT_ADDRESS} does not exist"
    assert f"vf blue: {ABSENT_ADDRESS} does not exist" in daemon.run_cli("pci").stdout

    blue = daemon.get_vf_host("blue")
    assert f"Port GUID: {BLUE['guid']}" in blue.run("ibstat").stdout
    assert "outside" in blue.run("ibnetdiscover").stdout
    assert "SMINFO_MASTER" in blue.run("sminfo").stdout
    guest = blue.open_peer()
    for source in (mads.make_gid(GUID), None):
        assert guest.query_sa(sa.make_path_query(mads.GET, source, dlid=NODES["peer"].lid)).status \
            == 0
    assert guest.query_sa(sa.make_path_query(mads.GET, dlid=NODES["sm"].lid)).status == 0
    assert guest.query_sa(sa.make_path_query(mads.GET, dlid=NODES["red1"].lid)).status \
        == sa.NO_RECORDS
    assert guest.query_sa(sa.make_join(sa.make_broadcast_mgid(0x8010),
                                       mads.make_gid(GUID))).status == sa.DENIED
    assert daemon.get_status()["ports"][0]["guid_slots_used"] == 1

    assert daemon.run_cli("vf", "show", "blue", "--qemu").stdout.split()[-2:] == \
        ["-device", f"vfio-pci,host={ABSENT_ADDRESS}"]
    xml = daemon.run_cli("vf", "show", "blue", "--libvirt").stdout
    devices = ElementTree.fromstring(f"<devices>{xml}</devices>")
    assert devices.find("hostdev[@type='pci']/source/address").attrib == \
        {"domain": "0xfffe", "bus": "0xfd", "slot": "0x1c", "function": "0x7"}


def test_invalid_pci_settings_fail_with_one_line(lab, daemon):
    daemon.start({"blue": BLUE})
    other_pci_option = "--pci=FFFE:FD:1C.6"
    for options, expected_error in {
            ("--pci=../03:00.2",): 'expected a PCI address such as "0000:03:00.2"',
            (other_pci_option,): "vf red: pci: fffe:fd:1c.6 does not exist",
            ("--pci=" + ABSENT_ADDRESS.upper(),): f"{ABSENT_ADDRESS} belongs to vf blue",
            (other_pci_option, "--guid=shared"): "a PCI function requires an explicit GUID",
            (other_pci_option, "--guid=sm"): "a PCI function requires an explicit GUID",
            (other_pci_option,
             "--vlans=1,2"): "a PCI function cannot be restricted to a list of VLANs"}.items():
        result = daemon.run_cli("vf", "add", "red", *options, check=False)
        line, = result.stderr.splitlines()
        assert result.returncode == 1 and expected_error in line

    daemon.configure({"blue": {**BLUE, "rate": 10}})
    assert daemon.run_cli("reload").stdout == "vf blue: changed rate\n"
    daemon.configure({"blue": {**BLUE, "pci": "fffe:fd:1c.6"}})
    assert "madtun.toml: vf blue: pci: " in daemon.run_cli("reload", check=False).stderr
    assert [vf["pci"] for vf in daemon.get_status()["vfs"]] == [ABSENT_ADDRESS]
