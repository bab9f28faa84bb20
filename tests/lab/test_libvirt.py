"""The libvirt hook, invoked as by libvirt, and the channel definition that `vf show` prints."""
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import mads, release
from support.daemon import Daemon
from support.doctor import find_issue, run_doctor
from support.lab import NODES
from support.process import ROOT, TIMEOUT_SECONDS, get_base_environment, wait_until

GUID, OTHER_GUID = "0x0002c903aa000001", "0x0002c903aa000002"
UUID, OTHER_UUID = (f"5a1c0e52-7d0b-4c6e-9a55-00000000000{n}" for n in (1, 2))
# Existing domains depend on this value, so it must never change.
GUID_OF_UUID = "0x0203d5db11f7fd13"
QEMU_UID = os.getuid() or 64055  # Only root can chown a socket to another user.
BLUE = f'name="blue" guid="{GUID}" pkeys="0x8010" max_groups="7"'
HOOK = ROOT / "integrations/libvirt/libvirt-hook"


def make_domain_xml(attributes=BLUE, uuid=UUID, extra_metadata=""):
    if attributes and "pkeys=" not in attributes:
        attributes += ' pkeys="0x8010"'
    vf = f'<m:vf xmlns:m="urn:madtun:libvirt:1" {attributes}/>' if attributes else ""
    return f"""<domain type="kvm"><name>guest</name><uuid>{uuid}</uuid>
        <metadata><o:vf xmlns:o="urn:other" name="foreign"/>{vf}{extra_metadata}</metadata>
        <seclabel type="static" model="dac"><label>+{QEMU_UID}:+{QEMU_UID}</label></seclabel>
        </domain>"""


def get_hook_environment(daemon):
    """A fake virsh is first on PATH. It lists UUID as running, and logs each `virsh metadata`."""
    return {"MADTUN_RUNTIME_DIR": str(daemon.runtime_dir), "MADTUN_LIBVIRT_HOOK": str(HOOK),
            "MADTUN_HOOK_DIR": str(daemon.directory / "hook"), "VIRSH_DOMAINS": UUID,
            "VIRSH_LOG": str(daemon.directory / "virsh.log"),
            "PATH": f"{ROOT}/tests/lab/fake_virsh:{get_base_environment()['PATH']}"}


def run_hook(daemon, operation, xml=make_domain_xml(), status=0, prefix=()):
    """Runs the hook, checks that it exits with `status`, and returns its stderr."""
    env = get_base_environment() | get_hook_environment(daemon)
    phase = "end" if operation in ("stopped", "release") else "begin"
    args = [operation] if operation.startswith("--") else ["guest", operation, phase, "-"]
    result = subprocess.run([*prefix, HOOK, *args], input=xml, env=env, capture_output=True,
                            text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    errors = [line for line in result.stderr.splitlines() if not line.startswith("madtun: warning")]
    assert len(errors) == status, result.stderr
    return result.stderr


def get_vf_settings(daemon):
    return {
        vf["name"]: json.loads(daemon.run_cli("vf", "show", vf["name"], "--json").stdout)["asked"]
        for vf in daemon.get_status()["vfs"]}


@pytest.fixture
def service(lab, daemon):
    return daemon.start({})


def test_vf_exists_from_prepare_to_release(service):
    run_hook(service, "prepare")
    blue = service.wait_for("blue", state="active", guid=GUID)
    assert Path(blue["socket"]).stat().st_uid == QEMU_UID
    assert get_vf_settings(service)["blue"]["max_groups"] == 7
    guest = service.get_vf_host("blue").open_peer()
    for operation in ("prepare", "start", "started", "reconnect", "stopped"):
        run_hook(service, operation)
    assert service.log.count("vf blue: added") == 1
    assert guest.query_sa(mads.make_node_query()).status == 0
    for _ in range(2):
        run_hook(service, "release")
        assert get_vf_settings(service) == {}


def test_hook_accepts_every_guid_format(service):
    for guid in ("0x2C903AA000001", GUID[2:], "2:c903:aa00:1", "0:2:c9:3:aa:0:0:1", "shared"):
        run_hook(service, "prepare", make_domain_xml(f'name="blue" guid="{guid}"'))
        assert get_vf_settings(service)["blue"]["guid"] == (guid if guid == "shared" else GUID)
        run_hook(service, "release")
        assert get_vf_settings(service) == {}


def test_stale_vf_is_replaced_by_new_metadata(service):
    run_hook(service, "prepare")
    run_hook(service, "prepare", make_domain_xml('name="blue" rate="9"'))
    assert (get_vf_settings(service)["blue"]["guid"], get_vf_settings(service)["blue"]["rate"]) == (
        GUID_OF_UUID, 9)
    run_hook(service, "prepare", make_domain_xml('name="navy"'))
    assert list(get_vf_settings(service)) == ["navy"]


@pytest.mark.parametrize("operation", ["reconnect", "migrate", "restore", "attach", "started",
                                       "future"])
def test_unhandled_operations_succeed_silently_without_service(daemon, operation):
    for xml in (make_domain_xml(), "<torn"):
        run_hook(daemon, operation, xml)


def test_domain_without_metadata_needs_no_service(daemon):
    interface = """<devices><interface type="hostdev"><source>
        <address type="pci" bus="0x02" function="0x1"/></source></interface></devices></domain>"""
    for operation in ("prepare", "start", "started", "release"):
        run_hook(daemon, operation, make_domain_xml(None).replace("</domain>", interface))
    assert list(daemon.directory.iterdir()) == []


@pytest.mark.parametrize("creator", ["file", "operator", "domain"])
def test_hook_does_not_modify_vf_created_by_others(service, creator):
    if creator == "file":
        service.reload({"blue": {"guid": GUID}})
    elif creator == "operator":
        service.run_cli("vf", "add", "blue", "--guid", GUID, "--owner", QEMU_UID)
    else:
        run_hook(service, "prepare", make_domain_xml(uuid=OTHER_UUID))
    before = get_vf_settings(service)
    assert "not made for this domain" in run_hook(service, "prepare", status=1)
    run_hook(service, "release")  # As libvirt does after a failed start.
    assert get_vf_settings(service) == before and "blue" in before


def test_release_keeps_vf_replaced_by_operator(service):
    run_hook(service, "prepare")
    service.run_cli("vf", "del", "blue")
    service.run_cli("vf", "add", "blue", "--guid", OTHER_GUID, "--owner", QEMU_UID)
    run_hook(service, "release")
    assert get_vf_settings(service)["blue"]["guid"] == OTHER_GUID


def test_release_can_be_retried_after_service_starts(service):
    run_hook(service, "prepare")
    service.stop()
    run_hook(service, "release", status=1)
    run_hook(service.start(), "release")
    assert get_vf_settings(service) == {}


def test_default_guid_is_derived_from_uuid(service):
    for attributes, uuid in (('name="blue"', UUID), ('name="blue" guid="auto"', UUID.upper())):
        run_hook(service, "prepare", make_domain_xml(attributes, uuid))
        service.wait_for("blue", state="active", guid=GUID_OF_UUID)
        run_hook(service, "release")
    run_hook(service, "prepare", make_domain_xml('name="blue"', OTHER_UUID))
    assert service.wait_for("blue", state="active")["guid"] != GUID_OF_UUID


def set_old_boot_id(service, name):
    fields = service.get_vf_status(name)["managed_by"].split(":")
    fields[2] = "0b7a11f3-0000-4000-8000-000000000000"
    service.run_cli("vf", "set", name, "--managed-by", ":".join(fields))


def test_clear_orphans_keeps_vfs_of_running_domains(service, make_daemon):
    run_hook(service, "--clear-orphans")
    run_hook(service, "prepare")
    run_hook(service, "prepare", make_domain_xml('name="running"', OTHER_UUID))
    run_hook(service, "prepare", make_domain_xml('name="crashed"', UUID[:-1] + "3"))
    service.wait_for("blue", state="active")
    set_old_boot_id(service, "crashed")
    service.stop()
    run_hook(service, "release", status=1)
    assert "is not running" in run_hook(service, "--clear-orphans", status=1)

    next_host = make_daemon("hyp2").start({})
    run_hook(next_host, "prepare")
    next_host.wait_for("blue", reason="duplicate_guid")
    run_hook(service.start(), "--clear-orphans")
    assert list(get_vf_settings(service)) == ["running"]
    next_host.wait_for("blue", state="active")


def test_orphan_with_same_guid_is_replaced_by_new_domain(service):
    run_hook(service, "prepare")
    set_old_boot_id(service, "blue")
    run_hook(service, "prepare", make_domain_xml(f'name="navy" guid="{GUID}"', OTHER_UUID))
    assert list(get_vf_settings(service)) == ["navy"]


def test_suspension_survives_domain_restart(service):
    run_hook(service, "prepare")
    service.run_cli("vf", "suspend", "blue")
    for operation in ("release", "--clear-orphans", "prepare", "--clear-orphans", "release"):
        run_hook(service, operation)
        assert service.get_vf_status("blue")["reason"] == "suspended"
    for attributes in ('name="blue" rate="9"', 'name="renamed" guid="sm"'):
        assert "vf blue is suspended" in run_hook(service, "prepare", make_domain_xml(attributes),
                                                  status=1)
    service.run_cli("vf", "resume", "blue")
    run_hook(service, "--clear-orphans")
    assert get_vf_settings(service) == {}


def read_suspension_metadata(daemon):
    """Returns the element that the last `virsh metadata` left in the domain's live XML."""
    log = daemon.directory / "virsh.log"
    if not log.exists():
        return ""
    domain, uri, scope, *change = log.read_text().split()
    assert (domain, scope) == (UUID, "--live")
    return "" if change == ["--remove"] else change[-1].replace("/>", f' xmlns="{uri}"/>')


def run_cli_with_hook(daemon, *args, check=True, **variables):
    return daemon.operator.with_env(**get_hook_environment(daemon) | variables).run(
        "madtun", *args, check=check)


@pytest.mark.parametrize("guid", ["sm", "shared", "auto"])
@pytest.mark.parametrize("first_operation", ["migrate", "restore"])
def test_suspension_survives_migration_and_restore(service, make_daemon, guid, first_operation):
    attributes, target = f'name="blue" guid="{guid}"', make_daemon("hyp2").start({})
    run_hook(service, "prepare", make_domain_xml(attributes))
    run_cli_with_hook(service, "vf", "suspend", "blue")
    live_xml = make_domain_xml(attributes, extra_metadata=read_suspension_metadata(service))
    for operation in (first_operation, "prepare", "started"):
        run_hook(target, operation, live_xml)
    run_hook(service, "release", live_xml)
    assert target.get_vf_status("blue")["reason"] == "suspended"
    assert not (target.directory / "virsh.log").exists(), "a hook that calls libvirt deadlocks"

    service.run_cli("vf", "del", "blue")
    run_cli_with_hook(target, "vf", "resume", "blue")
    assert (target.directory / "virsh.log").read_text().split()[-1] == "--remove"
    target.wait_for("blue", state="active")


def wrap_vf_elements(*attribute_lists):
    elements = "".join(f'<vf {attributes} pkeys="0x8010"/>' for attributes in attribute_lists)
    return f'<vfs xmlns="urn:madtun:libvirt:1">{elements}</vfs>'


def test_domain_with_several_vfs_migrates_with_suspension_of_each(service, make_daemon):
    def get_suspended_names(daemon):
        return {vf["name"] for vf in daemon.get_status()["vfs"] if vf["suspended"]}
    metadata = wrap_vf_elements('name="blue"', 'name="navy"')
    run_hook(service, "prepare", make_domain_xml(None, extra_metadata=metadata))
    service.wait_for("blue", state="active", guid=GUID_OF_UUID)
    service.wait_for("navy", state="active", guid="0x06" + GUID_OF_UUID[4:])
    run_cli_with_hook(service, "vf", "suspend", "navy")

    target = make_daemon("hyp2").start({})
    live_xml = make_domain_xml(None, extra_metadata=metadata + read_suspension_metadata(service))
    for operation in ("migrate", "prepare"):
        run_hook(target, operation, live_xml)
    run_hook(service, "release", live_xml)
    assert (list(get_vf_settings(service)), get_suspended_names(target)) == (["navy"], {"navy"})
    assert get_vf_settings(target)["blue"]["guid"] == GUID_OF_UUID

    xml = make_domain_xml(None, extra_metadata=wrap_vf_elements('name="red"', 'name="red"'))
    assert 'two vf elements have the name "red"' in run_hook(service, "prepare", xml, status=1)


def test_suspension_is_copied_to_restarted_domain(service):
    run_hook(service, "prepare")
    service.run_cli("vf", "suspend", "blue")
    for operation in ("release", "prepare", "started"):
        run_hook(service, operation)
    wait_until(lambda: read_suspension_metadata(service), "the suspension in the domain's metadata")


def test_suspend_fails_if_domain_metadata_cannot_be_updated(service):
    run_hook(service, "prepare")
    result = run_cli_with_hook(service, "vf", "suspend", "blue", check=False, VIRSH_LOG="/none/log")
    assert result.returncode == 1 and "a migration would undo it" in result.stderr
    assert service.get_vf_status("blue")["reason"] == "suspended"


def test_vf_has_managed_by_and_no_record(service):
    run_hook(service, "prepare")
    assert get_vf_settings(service)["blue"]["managed_by"].startswith(f"libvirt:{UUID}:")
    assert list((service.directory / "hook").iterdir()) == []
    service.run_cli("vf", "set", "blue", "--owner", f"{QEMU_UID}:{os.getgid()}")
    run_hook(service, "release", make_domain_xml(None))  # The element was removed while it ran.
    assert get_vf_settings(service) == {} and list((service.directory / "hook").iterdir()) == []


def test_vf_with_derived_guid_is_adopted_by_domain(service):
    service.run_cli("vf", "add", "blue", "--guid", GUID_OF_UUID, "--pkeys", "0x8010")
    for operation in ("prepare", "release"):
        run_hook(service, operation, make_domain_xml('name="blue"'))
    assert get_vf_settings(service) == {}


def test_session_domain_needs_no_access_to_hook_directory(daemon):
    (daemon.directory / "hook").mkdir(mode=0)
    prefix = ("setpriv", "--bounding-set=-all") if os.getuid() == 0 else ()
    for operation in ("prepare", "start", "started", "reconnect", "stopped", "release"):
        run_hook(daemon, operation, make_domain_xml(None), prefix=prefix)
    assert "requires qemu:///system" in run_hook(daemon, "prepare", status=1, prefix=prefix)
    (daemon.directory / "hook").chmod(0o700)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can chown the recorded VF's socket")
@pytest.mark.parametrize("is_same_boot", [True, False])
def test_released_record_is_migrated_at_service_start(lab, daemon, is_same_boot):
    directory = ROOT / "tests/golden/489b7a1/libvirt"
    path = shutil.copytree(directory / "notes", daemon.directory / "hook") / "vm.json"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    path.write_text(json.dumps(json.loads(path.read_text())
                               | {"boot": boot_id if is_same_boot else OTHER_UUID}))
    release.restore_state(daemon, directory).start()
    run_hook(daemon, "--clear-orphans")
    assert not path.exists()
    assert [vf["managed_by"].split(":")[:2] for vf in daemon.get_status()["vfs"]] == (
        [["libvirt", UUID]] if is_same_boot else [])


def test_record_without_boot_id_is_treated_as_running(service):
    service.run_cli("vf", "add", "blue", "--owner", QEMU_UID)
    (service.directory / "hook").mkdir()
    (service.directory / "hook/blue.json").write_text(
        f'{{"domain": "{UUID}", "settings": {{"owner": "{QEMU_UID}"}}}}')
    run_hook(service, "--clear-orphans")
    assert list(get_vf_settings(service)) == ["blue"]
    run_hook(service, "release", make_domain_xml('name="blue"'))
    assert get_vf_settings(service) == {}


def test_missing_pkey_or_link_fails_migration_but_not_start(lab, service, make_daemon):
    target = make_daemon("hyp2").start({})  # hyp2 is only a limited member of the red partition.
    red_xml = make_domain_xml('name="red" pkeys="0x8020"')
    run_hook(service, "prepare", red_xml)
    service.wait_for("red", state="active")
    run_hook(target, "migrate", red_xml)
    assert "port default lacks P_Key 0x8020 of vf red" in run_hook(target, "prepare", red_xml,
                                                                   status=1)
    assert get_vf_settings(target) == {} and list((target.directory / "hook").iterdir()) == []
    # Simulate an aborted migration, followed much later by a normal start.
    run_hook(target, "migrate", red_xml)
    os.utime(target.directory / f"hook/{UUID}.incoming", (0, 0))
    run_hook(target, "prepare", red_xml)
    run_hook(target, "release", red_xml)

    limited_xml = make_domain_xml('name="red" pkeys="0x0020"')
    run_hook(target, "migrate", limited_xml)
    run_hook(target, "prepare", limited_xml)
    run_hook(target, "release", limited_xml)
    lab.run_console_command('Unlink "hyp2"')
    wait_until(lambda: target.get_status()["ports"][0]["state"] == "down", "the link to be down")
    run_hook(target, "migrate", limited_xml)
    assert "link is down" in run_hook(target, "prepare", limited_xml, status=1)


def test_invalid_metadata_fails_start_with_one_line(service):
    for attributes, expected_error in {'name="../x"': "../x", 'guid="auto"': "name",
                                       'name="a" guid="nonsense"': "nonsense",
                                       'name="a" managed_by="x"': "only the hook may set",
                                       'name="a" colour="red"': "colour",
                                       'name="a" runtime_dir="x"': "runtime_dir"}.items():
        assert expected_error in run_hook(service, "prepare", make_domain_xml(attributes), status=1)
    assert get_vf_settings(service) == {} and list((service.directory / "hook").iterdir()) == []


def test_guid_moves_to_destination_on_migration(lab, service, make_daemon):
    target, observer = make_daemon("hyp2").start({}), lab.get_node("peer").open_peer()

    def query_dlids():
        query = mads.make_path_query(mads.make_gid(NODES["peer"].guid), mads.make_gid(GUID),
                                     pkey=0x8010)
        return [path.dlid for path in mads.parse_paths(observer.query_sa(query))]

    for source, destination, source_node, destination_node in ((service, target, "hyp1", "hyp2"),
                                                               (target, service, "hyp2", "hyp1")):
        run_hook(source, "prepare")
        source.wait_for("blue", state="active")
        for operation in ("migrate", "prepare", "start"):
            run_hook(destination, operation)
        destination.wait_for("blue", state="pending", reason="duplicate_guid")
        assert query_dlids() == [NODES[source_node].lid]
        guest = destination.get_vf_host("blue").open_peer()
        finding = find_issue(destination, "vf blue", "identity")
        assert finding["result"] == "warning" and "another guid" not in finding["remedy"]
        run_hook(source, "release")
        destination.wait_for("blue", state="active", guid=GUID)
        assert query_dlids() == [NODES[destination_node].lid]
        guest.close()


def test_doctor_checks_socket_access_of_qemu_user(service, tmp_path):
    service.reload({"blue": {}})
    root, user = tmp_path / "root", os.getuid() + 4242
    for directory in ("run/libvirt/qemu", "proc/7"):
        (root / directory).mkdir(parents=True)
    (root / "proc/7/status").write_text(f"Uid:\t{user}\t{user}\nGid:\t9\nGroups:\t{os.getgid()}\n")
    (root / "proc/7/cmdline").write_text(
        f"qemu\0-chardev\0socket,id=a,path={service.get_vf_status('blue')['socket']},reconnect=1\0")

    def get_owner_findings():
        return [finding
                for finding in run_doctor(service, "--root", root) if finding["check"] == "owner"]
    assert get_owner_findings() == [], "a process without a libvirt PID file must be ignored"
    (root / "run/libvirt/qemu/web.pid").write_text("7")
    problem, = get_owner_findings()
    assert problem["result"] == "problem" and "domain web" in problem["detail"]
    assert f'owner = "{user}"' in problem["remedy"]
    assert "has no owner" in service.run_cli("vf", "show", "blue", "--libvirt").stderr
    service.reload({"blue": {"owner": f":{os.getgid()}"}})
    assert get_owner_findings() == [] \
        and not service.run_cli("vf", "show", "blue", "--libvirt").stderr


def test_vf_show_uses_reconnect_option_of_qemu_version(lab, tmp_path):
    qemu = tmp_path / f"qemu-system-{os.uname().machine}"
    env = lab.get_node("hyp1").env
    with Daemon(tmp_path / "daemon", env | {"PATH": f"{tmp_path}:{env['PATH']}"}) as daemon:
        def get_reconnect_option(*args):
            chardev = daemon.run_cli("vf", "show", "blue", "--qemu", *args).stdout.split()[1]
            return chardev.split(",")[-1]
        daemon.start({"blue": {}})
        for version, expected in (("7.2.22", "reconnect=1"), ("9.1.50", "reconnect=1"),
                                  ("9.2.0", "reconnect-ms=1000"), ("10.2", "reconnect-ms=1000")):
            assert get_reconnect_option("--qemu-version", version) == expected
            qemu.write_text(f"#!/bin/sh\necho 'QEMU emulator version {version} (Debian)'\n")
            qemu.chmod(0o755)
            assert get_reconnect_option() == expected
        qemu.write_text("#!/bin/sh\nexit 127\n")
        assert get_reconnect_option() == "reconnect-ms=1000"
        result = daemon.run_cli("vf", "show", "blue", "--qemu", "--qemu-version", "new",
                                check=False)
        assert result.returncode == 2 and '"new" is not valid' in result.stderr


def test_vf_show_escapes_special_characters_in_socket_path(lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("show") / "a,b &'<", lab.get_node("hyp1").env) as daemon:
        socket = daemon.start_and_wait_active({"blue": {}}).get_vf_status("blue")["socket"]
        arguments = daemon.run_cli("vf", "show", "blue", "--qemu", "--qemu-version", "7.2").stdout
        assert shlex.split(arguments) == [
            "-chardev", f"socket,id=madtun,path={socket.replace(',', ',,')},reconnect=1",
            "-device", "virtio-serial-pci",
            "-device", "virtserialport,chardev=madtun,name=madtun.0"]
        channel = ElementTree.fromstring(daemon.run_cli("vf", "show", "blue", "--libvirt").stdout)
        assert channel.find("source").attrib == {"mode": "connect", "path": socket}
        assert channel.find("source/reconnect").get("enabled") == "yes"
        assert channel.find("target").attrib == {"type": "virtio", "name": "madtun.0"}
        assert daemon.run_cli("vf", "show", "blue", "--qemu", "--libvirt", check=False).returncode \
            == 2
