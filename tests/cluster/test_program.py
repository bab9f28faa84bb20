"""madtun-dra outside a cluster: its command line and its Debian package."""
import shutil
import tarfile
from contextlib import ExitStack

import pytest

from support.host import Host
from support.process import BUILD, get_base_environment


@pytest.fixture
def host(tmp_path):
    """A Host without KUBERNETES variables, so that the driver cannot use an enclosing cluster."""
    env = {key: value for key, value in get_base_environment().items() if "KUBERNETES" not in key}
    with ExitStack() as cleanup:
        yield Host(tmp_path, env, cleanup)


@pytest.mark.parametrize("options, expected_error", [
    ("", "--node is required"),
    ("--node n", "--api-server is required outside a pod"),
    ("--node n --shared=-1", "--shared must be from 0 to 1024"),
    ("--node n --group 0", "--group must be from 1 to"),
])
def test_invalid_options_exit_with_usage_error(host, options, expected_error):
    result = host.run("madtun-dra", *options.split(), check=False)
    assert result.returncode == 2 and expected_error in result.stderr


def test_driver_logs_missing_dependencies_and_keeps_running(host):
    command = ("madtun-dra --node n --api-server https://127.0.0.1:1 --credentials none "
               "--runtime-dir run --state-dir state --cdi-dir cdi --registry-dir registry").split()
    assert "directory not found: registry" in host.run(*command, check=False).stderr
    for name in ("registry", "state"):
        (host.directory / name).mkdir()
    (host.directory / "state/torn.json").write_text('{"claim"')

    driver = host.spawn(*command)
    for line in ("reading state/torn.json failed", "madtund is not running in run",
                 "publishing the devices failed: cannot read none/token"):
        driver.wait_for(lambda: line in driver.stderr_text, line)
    assert "another madtun-dra is already running" in host.run(*command, check=False).stderr
    assert driver.stop() == 0
    assert not list((host.directory / "registry").iterdir())


def test_package_contains_files_to_build_image(host):
    host.run("cpack", "--config", BUILD / "CPackDra.cmake")
    package, = host.directory.glob("madtun-dra_*.deb")
    depends = host.run("dpkg-deb", "--field", package, "Depends").stdout
    assert "madtun (= " in depends and "libgrpc++" in depends
    host.run("dpkg-deb", "--extract", package, "root")
    usr = host.directory / "root/usr"
    assert [path.name for path in (usr / "bin").iterdir()] == ["madtun-dra"]
    assert "registry" in host.run("zcat", usr / "share/man/man8/madtun-dra.8.gz").stdout

    # Stand in for the madtun package, which provides the guest library.
    hook, = usr.glob("lib/**/madtun/madtun-idmap-hook")
    shutil.copytree(BUILD / "lib", hook.parents[1], symlinks=True, dirs_exist_ok=True,
                    ignore=shutil.ignore_patterns(hook.name))
    build_result = host.with_env(PATH=f"{usr}/bin:/usr/bin").run(
        usr / "share/madtun-dra/build-image", "i")
    image = build_result.stdout.split()[-1]
    assert f"image: {image}\n" in (usr / "share/madtun-dra/manifests/driver.yaml").read_text()
    with tarfile.open(host.directory / "i") as archive:
        names = tarfile.open(fileobj=archive.extractfile("layer.tar")).getnames()
    assert "./var/lib/madtun-dra/lib/madtun/libibumad.so.3" in names
    assert "./var/lib/madtun-dra/lib/madtun/madtun-idmap-hook" in names
    assert not any("libmadtun-sim" in name for name in names)
