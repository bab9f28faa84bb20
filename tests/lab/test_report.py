"""madtun report, with a service that is running, stuck or stopped."""
import json
import tarfile

import pytest

from support import mads
from support.daemon import Daemon
from support.lab import NODES

SA_KEY = 0x5ec2e75ec2e7
OFFLINE_FILES = {"versions.txt", "madtun.toml", "stored-vfs.json", "drops.txt", "history.pcapng"}
ONLINE_FILES = {"status.json", "vfs.json", "doctor.txt", "metrics.prom", "connections.txt"}


@pytest.fixture
def service(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        daemon.start_and_wait_active({"blue": {"pkeys": [0x8010]}})
        daemon.run_cli("vf", "add", "green")
        guest = daemon.get_vf_host("blue").open_peer()
        request = mads.make_sa_request(mads.SET, mads.GUID_RECORD, sm_key=SA_KEY)
        assert guest.send_and_receive(request, NODES["sm"].lid).mad.status
        guest.close()
        yield daemon


def write_report(service):
    """Returns the content of each file in the archive, and the names that are missing."""
    path = service.directory / "report.tar.gz"
    result = service.run_cli("report", path, "--config", service.config, "--json")
    assert path.stat().st_mode & 0o777 == 0o600
    with tarfile.open(path) as archive:
        files = {member.name.removeprefix("madtun-report/"): archive.extractfile(member).read()
                 for member in archive if member.isfile()}
    return files, set(json.loads(result.stdout)["missing"])


def test_report_has_every_part_and_no_key(service):
    with service.config.open("a") as config:
        print(f"# The SM's is {SA_KEY:#x}", file=config)
    files, missing_names = write_report(service)
    assert not missing_names & (OFFLINE_FILES | ONLINE_FILES)
    assert [vf["name"] for vf in json.loads(files["status.json"])["vfs"]] == ["blue", "green"]
    assert b"sa_write" in files["drops.txt"] and b"green" in files["stored-vfs.json"]
    assert b"pkeys = [" in files["madtun.toml"] and b"madtun 0." in files["versions.txt"]
    for name, content in files.items():
        for key in (f"{SA_KEY:x}".encode(), SA_KEY.to_bytes(6, "big")):
            assert key not in content, name


def test_report_of_stuck_service_has_history_and_reasons(service):
    with service.process.pause():
        files, missing_names = write_report(service)
    assert "status.json" in missing_names and not missing_names & OFFLINE_FILES
    assert files["status.json.stderr"] and b"sa_write" in files["drops.txt"]


def test_report_of_stopped_service_omits_key_in_invalid_configuration(service):
    service.stop()
    with service.config.open("a") as config:
        print(f"[port.ib]\nSA_Key = {SA_KEY:#x}\nsm_key {SA_KEY:#x}", file=config)
    files, _ = write_report(service)
    assert b"SA_Key = ..." in files["madtun.toml"] and b"sa_write" in files["drops.txt"]
    assert not any(f"{SA_KEY:x}".encode() in content for content in files.values())


def test_symbolic_link_in_state_dir_is_not_followed(service):
    service.stop()
    stored_vfs = service.directory / "state" / "vfs.json"
    stored_vfs.unlink()
    stored_vfs.symlink_to(service.config)
    files, missing_names = write_report(service)
    assert "stored-vfs.json" in missing_names and "stored-vfs.json" not in files


def test_existing_file_is_not_overwritten(service):
    result = service.run_cli("report", service.config, check=False)
    assert result.returncode == 1 and "File exists" in result.stderr
    assert "pkeys" in service.config.read_text()
