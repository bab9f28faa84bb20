"""An installation outside the checkout, and the contents of the Debian package."""
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.process import BUILD, ROOT

BLUE = "0x0002c903aa000001"


def get_output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def list_commands():
    listing = get_output(BUILD / "bin/madtun", "--help").split("Commands:\n")[1].split("\n\n")[0]
    names = [re.split(r"\s\s+", line.strip())[0] for line in listing.splitlines()]
    assert "status" in names
    return names


def list_options(command):
    text = get_output(BUILD / "bin/madtun", *command.split(), "--help")
    options = set(re.findall(r"^  (?:-. \[ )?(--[\w-]+)", text, re.M))
    assert "--help" in options
    return options


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("install") / "a prefix"
    get_output("cmake", "--install", BUILD, "--prefix", prefix.name, cwd=prefix.parent)
    return prefix


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    get_output("cpack", "--config", BUILD / "CPackConfig.cmake", cwd=directory)
    package, = directory.glob("madtun_*.deb")
    get_output("dpkg-deb", "--raw-extract", package, directory / "root")
    return directory / "root"


def test_installed_programs_run_without_build_tree(prefix, lab, tmp_path):
    env = {**lab.get_node("hyp1").env, "PATH": f"{prefix}/bin:/usr/bin:/usr/sbin"}
    with Daemon(tmp_path / "daemon", env) as daemon:
        blue = daemon.start_and_wait_active({"blue": {"guid": BLUE, "pkeys": [0x8010]}}) \
            .get_vf_host("blue")
        assert f"Port GUID: {BLUE}" in blue.run("ibstat").stdout
        assert "hyp2" in blue.run("saquery").stdout

        guest = blue.run("cat", "/proc/self/maps").stdout
        service = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert re.search(re.escape(str(prefix)) + r"/\S+/madtun/libibumad.so.3", guest)
    assert f"{prefix}/bin/madtund" in service
    # The lab library is not installed, and is not needed with a real kernel port.
    assert set(re.findall(re.escape(f"{BUILD}/") + "(.*)", guest + service)) == (
        {"lib/libmadtun-sim.so"} if "LD_PRELOAD" in env else set())


def test_installation_does_not_replace_host_libibumad(prefix):
    """ldconfig creates a symlink for each SONAME that it finds in the directory."""
    library, = prefix.rglob("libmadtun-umad.so")
    ldconfig_output = get_output("/sbin/ldconfig", "-n", "-X", "-v", library.parent)
    assert "libmadtun-umad.so" in ldconfig_output and "libibumad" not in ldconfig_output


def test_installed_cdi_spec_references_only_installed_files(prefix, lab, daemon):
    daemon.start_and_wait_active({"blue": {}})
    spec = get_output(prefix / "bin/madtun", "--runtime-dir", daemon.runtime_dir, "cdi")
    files = re.findall(r'"(?:hostPath|path)": "(.*)"', spec.replace(str(daemon.runtime_dir), ""))
    files.remove("/vf/blue")
    assert len(files) == 3 and all(Path(file).is_relative_to(prefix) for file in files)


def test_units_reference_installed_programs(prefix, unpacked):
    for tree, bin_directory in ((prefix, prefix / "bin"), (unpacked / "usr", "/usr/bin")):
        units = "".join(path.read_text() for path in (tree / "lib/systemd/system").iterdir())
        assert set(re.findall(r'"([^"\n]*/madtun[\w-]*)"', units)) == {
            f"{bin_directory}/{name}" for name in ("madtun", "madtund", "madtun-agent")}
        assert not re.search(r"@\w+@", units)


def test_package_has_executable_slurm_scripts(unpacked):
    for name in ("prolog", "task-prolog", "epilog"):
        script = unpacked / "usr/share/madtun/slurm" / name
        assert script.stat().st_mode & 0o777 == 0o755 and "'/usr/bin/madtun'" in script.read_text()


def test_packaged_config_is_conffile_without_vfs(unpacked, tmp_path):
    def check_config(path):
        return get_output(unpacked / "usr/bin/madtund", "--check", "--config", path)
    assert (unpacked / "DEBIAN/conffiles").read_text() == "/etc/madtun/madtun.toml\n"
    shipped_config = unpacked / "etc/madtun/madtun.toml"
    assert all(line.startswith("#") for line in shipped_config.read_text().splitlines() if line)
    assert "valid, with 0 VFs" in check_config(shipped_config)

    example = tmp_path / "madtun.toml"
    example.write_text(re.sub("(?m)^#> ", "", shipped_config.read_text()))
    assert re.search("valid, with [1-9]", check_config(example))


def test_package_contains_licence(unpacked):
    text = (unpacked / "usr/share/doc/madtun/copyright").read_text()
    for phrase in ("The madtun contributors", "GPL-2.0-only OR BSD-2-Clause",
                   "/usr/share/common-licenses/GPL-2", "Redistributions in binary form"):
        assert phrase in text


def test_man_page_has_every_command_and_option(prefix):
    page = get_output("zcat", prefix / "share/man/man1/madtun.1.gz").replace("\\-", "-")
    sections = dict(section.split("\n", 1) for section in page.split("\n.SS ")[1:])
    assert list(sections) == list_commands()
    for command, text in sections.items():
        assert all(option in text for option in list_options(command))


def test_every_program_and_key_has_a_man_page(prefix):
    for program in (prefix / "bin").iterdir():
        page, = prefix.glob(f"share/man/man[18]/{program.name}.?.gz")
        assert "Example" in get_output("zcat", page)
    keys = re.findall(r"^#(\w+)", get_output(prefix / "bin/madtund", "--help-keys"), re.M)
    page = get_output("zcat", prefix / "share/man/man5/madtun.toml.5.gz")
    assert "monitor_group" in keys and all(f"#{key}" in page for key in keys)


def test_documented_command_table_is_up_to_date(tmp_path):
    page = ROOT / "docs/reference/commands.md"
    get_output(ROOT / "scripts/fill-manual", BUILD / "bin", page, tmp_path / "page")
    assert page.read_text() == (tmp_path / "page").read_text(), "refresh it with: ./run docs"
    assert all(f"| `{command}` |" in page.read_text() for command in list_commands())


def test_documented_key_tables_are_up_to_date(tmp_path):
    page = ROOT / "docs/reference/configuration.md"
    get_output(ROOT / "scripts/fill-manual", BUILD / "bin", page, tmp_path / "page")
    assert page.read_text() == (tmp_path / "page").read_text(), "refresh it with: ./run docs"
    for row in ['`runtime_dir` | `"/run/madtun"`', "`busy_poll_us` | `50`", "`window` | `64`"]:
        assert f"| {row} |" in page.read_text()


def get_completions(prefix, line):
    """Returns the completions at the end of `madtun LINE`."""
    program = str(prefix / "bin/madtun")
    args = [program, *line.split(" ")]
    script = f"""
        source "$0"
        COMP_WORDS=({shlex.join(args)}) COMP_CWORD={len(args) - 1}
        _madtun {shlex.join([program, args[-1], args[-2]])}
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    completion = prefix / "share/bash-completion/completions/madtun"
    return set(get_output("bash", "-c", script, completion).split())


def test_completion_offers_every_command_and_option(prefix):
    assert get_completions(prefix, "") == {command.split()[0] for command in list_commands()}
    for command in list_commands():
        assert command.split()[-1] in get_completions(prefix, command)
        assert get_completions(prefix, command + " --") == list_options(command)


def test_completion_offers_vf_names_for_vf_arguments(prefix, lab, daemon):
    daemon.start_and_wait_active({"blue": {"guid": BLUE}, "red": {}})
    for line, expected in {"exec ": {"blue", "red"}, "trace --vf r": {"red"}, "exec blue ": set(),
                           "ping --count 3 b": {"blue"}, "ping -c ": set(),
                           "vf suspend b": {"blue"}, "vf apply /dev/nul": {"/dev/null"},
                           "vf show r": {"red"}, "vf add ": set(),
                           "exec blue -- mkfif": {"mkfifo"}}.items():
        assert get_completions(prefix, f"--runtime-dir {daemon.runtime_dir} {line}") == expected, \
            line
