"""The Debian package, installed under real systemd and udev. The last test removes it."""
import json
import os
import pwd
import re
import shutil
import signal
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import steering, vm
from support.daemon import format_toml
from support.dkms import prepare_dkms
from support.package import DPKG, install_package
from support.port_data import PortDataReader
from support.process import BUILD, TIMEOUT_SECONDS, wait_until

CONFIG = Path("/etc/madtun/madtun.toml")
DROP_INS = Path("/etc/systemd/system/madtund.service.d")
TEXTFILE_DIRECTORY = Path("/var/lib/prometheus/node-exporter")
VFS = {"web": {"gids": ["192.0.2.1"], "verbs": True},
       "tagged": {"gids": ["198.51.100.1"], "vlan": 100, "owner": "nobody:nogroup"}}

APPARMOR = BUILD / "apparmor"  # Created by lab/libvirt/fetch-apparmor.
HOOK = Path("/etc/libvirt/hooks/qemu.d/madtun")
DOMAIN = """<domain><uuid>7d1c6a40-0000-4000-8000-000000000001</uuid><metadata>
    <vf xmlns="urn:madtun:libvirt:1" name="guest" gids="fd00::1" owner="nobody"/>
    </metadata></domain>"""


def write_config(vfs, **port):
    CONFIG.write_text(format_toml({"port": {"roce": {"device": "rxe0", **port}}, "vf": vfs}))


def get_unit_property(system, name):
    return system.run("systemctl", "show", "--value", "-p", name, "madtund").stdout.strip()


def get_status(system):
    return json.loads(system.run("madtun", "status", "--json").stdout)


def get_vf_states(system):
    return {vf["name"]: vf["state"] for vf in get_status(system)["vfs"]}


def read_journal(system, *options):
    return system.run("journalctl", "-u", "madtund", "-o", "cat", *options).stdout


def run_ping(system, vf, *options):
    system.run("madtun", "ping", vf, "--count", 3, "--interval", 0, "--timeout", TIMEOUT_SECONDS,
               *options)


@pytest.fixture(scope="module")
def system(module_host):
    """A Host with the package installed, its service running, and no build tree on PATH."""
    system = module_host.with_env(PATH="/usr/sbin:/usr/bin:/sbin:/bin")
    package, = BUILD.glob("madtun_*.deb")
    install_package(system, package)
    assert "ok installed" in system.run("dpkg", "--status", "madtun").stdout
    assert get_unit_property(system, "ActiveState") == "inactive"

    system.cleanup.callback(system.run, "systemctl", "stop", "madtund", check=False)
    system.run("systemctl", "enable", "--now", "madtund")
    assert get_vf_states(system) == {}, "the shipped configuration must have no VFs"
    write_config(VFS)
    system.run("systemctl", "reload", "madtund")
    return system


def test_service_runs_unprivileged_with_exposure_below_two(system):
    process = Path("/proc", get_unit_property(system, "MainPID"))
    fields = dict(re.findall(r"(\w+):\s+(\S+)", (process / "status").read_text()))
    assert int(fields["Uid"]) == pwd.getpwnam("madtun").pw_uid != 0
    assert (int(fields["CapEff"], 16), fields["Seccomp"]) == (1, "2")  # Only CAP_CHOWN.
    umad, issm = Path("/dev/infiniband/umad0"), Path("/dev/infiniband/issm0")
    assert (umad.group(), stat.S_IMODE(umad.stat().st_mode)) == ("madtun", 0o660)
    assert not issm.exists() or issm.group() == "root"

    rating = system.run("systemd-analyze", "security", "madtund").stdout
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", rating)[1]) < 2.0, rating


@pytest.mark.parametrize("transport", ["shm", "verbs"])
def test_installed_service_responds_to_ping(system, transport):
    assert get_vf_states(system) == {"web": "active", "tagged": "active"}
    run_ping(system, "web", "--transport", transport)


def test_sandboxed_service_serves_owners_and_follows_leases(system):
    job = system.spawn("madtun", "run", "--name", "job", "--gids", "fd00::1", "--owner", "nobody",
                       "--", "sh", "-c", "echo started; exec sleep 1000")
    job.wait_for(lambda: "started" in job.stdout_text, "the command")
    system.run("systemctl", "restart", "madtund")
    status = system.run("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "madtun",
                        "status", "--json").stdout
    assert [vf["name"] for vf in json.loads(status)["vfs"]] == ["tagged", "job-roce"]
    job.stop(signal.SIGKILL)
    wait_until(lambda: "job-roce" not in get_vf_states(system), "the deletion of the VF")


def test_sandboxed_service_follows_network_stack(system, host):
    write_config(VFS | {"tagged": {**VFS["tagged"], "rdma_cm": True}})
    host.cleanup.callback(system.run, "systemctl", "reload", "madtund")
    host.cleanup.callback(write_config, VFS)
    system.run(*vm.LOAD_CM.split())  # The unit's DeviceAllow= needs the device at the start.
    system.run("systemctl", "restart", "madtund")
    port = PortDataReader(SimpleNamespace(runtime_dir=Path("/run/madtun")), "tagged", host.cleanup)
    default_ttl = Path("/proc/sys/net/ipv4/ip_default_ttl")
    for mtu, tos, priority, ttl in ((1400, 106, 3, 33), (1500, 0, 0, 64)):
        vm.run_ip_commands(system,
                           f"link set wire0.100 mtu {mtu} type vlan egress-qos-map 2:{priority}")
        vm.set_default_roce_tos(system, "rxe0", tos)
        default_ttl.write_text(str(ttl))
        port.wait_for_address(mtu=mtu, default_tos=tos, service_levels=[0, priority, 0, 0],
                              hop_limit=ttl)


def test_reload_applies_valid_config_and_rejects_invalid_config(system):
    initial_pid = get_unit_property(system, "MainPID")
    write_config(VFS | {"six": {"gids": ["fd00::1"]}})
    system.run("systemctl", "reload", "madtund")
    assert get_vf_states(system)["six"] == "active"

    write_config(VFS | {"bad": {"gids": ["fd00::1"], "vlan": 5000}})
    result = system.run("systemctl", "reload", "madtund", check=False)
    write_config(VFS)
    assert result.returncode != 0
    wait_until(lambda: "5000 is not valid" in read_journal(system), "the error in the journal")
    assert set(get_vf_states(system)) == {"web", "tagged", "six"}
    assert get_unit_property(system, "MainPID") == initial_pid
    system.run("systemctl", "reload", "madtund")
    assert set(get_vf_states(system)) == set(VFS)
    assert re.search("^ready in /run/madtun$", read_journal(system, "-p", "info..info"), re.M)


def test_stored_vf_has_owner_and_survives_restart(system):
    system.run("madtun", "vf", "add", "live", "--gids", "fd00::1", "--owner", "daemon")
    system.run("systemctl", "restart", "madtund")
    system.run("systemctl", "reload", "madtund")
    assert get_vf_states(system)["live"] == "active"
    owners = {path.parent.name: path.owner() for path in Path("/run/madtun/vf").glob("*/*.sock")}
    assert owners == {"web": "madtun", "tagged": "nobody", "live": "daemon"}
    system.run("madtun", "vf", "del", "live")


def test_watchdog_restarts_hung_service(system):
    initial_pid = int(get_unit_property(system, "MainPID"))
    os.kill(initial_pid, signal.SIGSTOP)
    wait_until(lambda: not Path(f"/proc/{initial_pid}").exists(),
               "the watchdog to kill the service")
    wait_until(lambda: get_unit_property(system, "SubState") == "running", "the service to restart")
    assert get_unit_property(system, "NRestarts") == "1"
    assert "Watchdog timeout" in read_journal(system)
    history = system.run("madtun", "trace", "--since", "1h").stdout
    assert history.count("opened by madtund") > history.count("closed by madtund") + 1
    run_ping(system, "web")


def test_stop_keeps_vf_directories_and_removes_metrics(system):
    TEXTFILE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    shutil.chown(TEXTFILE_DIRECTORY, "nobody")
    metrics = TEXTFILE_DIRECTORY / "madtun.prom"
    system.run("systemctl", "start", "madtun-metrics.timer")
    wait_until(metrics.exists, "the timer to write the metrics")
    system.run("systemctl", "stop", "madtun-metrics.timer")
    assert 'vf="web"' in metrics.read_text()
    assert metrics.stat().st_mode & stat.S_IROTH

    # Keep the inode open, like a container's bind mount.
    directory_fd = os.open("/run/madtun/vf/web", os.O_RDONLY)
    system.cleanup.callback(os.close, directory_fd)
    system.run("systemctl", "stop", "madtund")
    assert system.run("systemctl", "start", "madtun-metrics", check=False).returncode != 0
    assert not list(TEXTFILE_DIRECTORY.glob("madtun.*"))
    system.run("systemctl", "start", "madtund")
    assert os.listdir(directory_fd)


def call_hook(system, operation, check=True):
    """Runs the hook like libvirtd: under its AppArmor profile, with a minimal environment."""
    (system.directory / "domain.xml").write_text(DOMAIN)
    # The profile runs shells unconfined, so enter it after the shell and before the hook.
    return system.run("env", "-i", "PATH=/usr/sbin:/usr/bin", "/bin/sh", "-c",
                      f"{APPARMOR}/usr/bin/aa-exec --immediate --profile libvirtd -- "
                      f"{HOOK} guest {operation} begin - <domain.xml", check=check)


def test_hook_runs_under_libvirtd_apparmor_profile(system):
    profiles = APPARMOR / "etc/apparmor.d"
    system.run(APPARMOR / "sbin/apparmor_parser", "--skip-cache", "--base", profiles,
               "--config-file", "/dev/null",  # Debian's config uses the installed features path.
               "--policy-features", APPARMOR / "usr/share/apparmor-features/features",
               profiles / "usr.sbin.libvirtd")
    assert "libvirtd (enforce)" in Path("/sys/kernel/security/apparmor/profiles").read_text()
    HOOK.parent.mkdir(parents=True, exist_ok=True)
    HOOK.unlink(missing_ok=True)
    HOOK.symlink_to("/usr/share/madtun/libvirt-hook")  # The symlink setup, which AppArmor denies.
    assert "Permission denied" in call_hook(system, "prepare", check=False).stderr

    system.run("install", "-D", "/usr/share/madtun/libvirt-hook-stub", HOOK)
    call_hook(system, "prepare")
    assert get_vf_states(system)["guest"] == "active"


def test_service_starts_before_libvirt_and_clears_orphans(system):
    assert {"libvirtd.service", "libvirt-guests.service"} <= set(
        get_unit_property(system, "Before").split())
    system.run("systemctl", "stop", "madtund")
    assert call_hook(system, "release", check=False).returncode == 1
    record = Path("/var/lib/madtun-libvirt/7d1c6a40-0000-4000-8000-000000000001.stopped")
    assert record.exists()
    system.run("systemctl", "start", "madtund")
    wait_until(lambda: not record.exists(), "removal of the orphan")
    assert set(get_vf_states(system)) == set(VFS)
    HOOK.unlink()


def test_container_runtimes_start_after_cdi_spec_is_written(system):
    """Each stub runtime fails unless the spec has its device at once. None requires madtun."""
    runtimes = ("docker", "containerd", "crio", "podman-restart")
    for runtime in runtimes:
        unit = Path(f"/run/systemd/system/{runtime}.service")
        unit.write_text("[Service]\nType=oneshot\nExecStart=grep -q tagged /run/cdi/madtun.json\n")
    Path("/run/systemd/system/boot.target").write_text(
        "[Unit]\nWants=" + " ".join(f"{name}.service" for name in (*runtimes, "madtun-cdi")) + "\n")
    system.run("systemctl", "stop", "madtund")
    system.run("systemctl", "daemon-reload")
    system.run("systemctl", "start", "boot.target")
    states = system.run("systemctl", "show", "-P", "ExecMainCode,ExecMainStatus", *runtimes)
    assert states.stdout.split() == [str(os.CLD_EXITED), "0"] * len(runtimes)
    system.run("systemctl", "stop", "madtun-cdi")


def test_dkms_package_gives_running_service_shared_cm(system, host):
    def get_cm_state():
        return get_status(system)["ports"][0]["cm"]
    # The build omits debugging data, which is slow. BTF would also need the headers' pahole.
    host = host.with_env(PATH=system.env["PATH"], KCFLAGS="-g0",
                         MAKEFLAGS="CONFIG_DEBUG_INFO_BTF_MODULES=")
    host.run(*vm.LOAD_CM.split())
    vm.add_addresses(host, {"wire0": ["192.0.2.10/32"]})
    write_config({"blue": {"gids": ["192.0.2.10"]}})
    host.run("systemctl", "reload", "madtund")
    assert get_cm_state() == "off"

    prepare_dkms(host)
    package, = BUILD.glob("madtun-cm-dkms_*.deb")
    host.cleanup.callback(steering.unload_module, host)
    with steering.expect_no_kernel_warning():
        install_package(host, package, "--ignore-depends=dkms", timeout=10 * TIMEOUT_SECONDS)
        wait_until(lambda: get_cm_state() == "shared", lambda: get_status(system))
        assert host.run("modinfo", "-n", "madtun_cm").stdout.count("/updates/dkms/") == 1
        assert Path("/usr/lib/modules-load.d/madtun-cm.conf").read_text() == "madtun_cm\n"
        assert (steering.DEVICE.group(), stat.S_IMODE(steering.DEVICE.stat().st_mode)) \
            == ("madtun", 0o660)
        port, = json.loads(host.run("madtun", "doctor", "--probe", "--json").stdout)["ports"]
        assert [finding["result"] for finding in port["findings"]] == ["ok"]

        host.run(*DPKG, "--purge", "madtun-cm-dkms")
        wait_until(lambda: get_cm_state() == "off", lambda: get_status(system))
    assert not [*Path("/lib/modules").glob("*/updates/dkms/*"), *Path("/var/lib/dkms").glob("mad*")]


def test_drop_in_acquires_cm_from_kernel_modules_in_use_by_ipoib(system):
    system.run(*vm.UNLOAD_CM.split())
    system.run("modprobe", "-a", "rdma_ucm", "ib_ipoib")
    write_config(VFS, own_cm=True)
    DROP_INS.mkdir()
    shutil.copy("/usr/share/doc/madtun/systemd/own-cm.conf", DROP_INS)
    system.run("systemctl", "daemon-reload")
    system.run("systemctl", "restart", "madtund")
    assert get_status(system)["ports"][0]["cm"] == "owned"
    assert all(Path("/sys/module", name).exists() for name in ("rdma_ucm", "ib_ipoib"))
    system.run("modprobe", "-r", "ib_ipoib")


def test_purge_stops_service_and_removes_all_files(system):
    process = Path("/proc", get_unit_property(system, "MainPID"))
    assert process.exists()
    assert system.spawn(*DPKG, "--purge", "madtun").wait(4 * TIMEOUT_SECONDS) == 0
    for path in (process, CONFIG, "/usr/bin/madtund", "/var/lib/madtun", "/run/madtun",
                 "/etc/systemd/system/multi-user.target.wants/madtund.service"):
        assert not os.path.lexists(path)
