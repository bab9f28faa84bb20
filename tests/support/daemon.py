"""A per-test madtund, on the fabric that its environment selects."""
import json
import signal
from contextlib import ExitStack
from pathlib import Path

from .host import Host


def format_toml_keys(keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def format_toml(tables):
    """Formats e.g. {"vf": {"blue": {"guid": "auto"}}} as TOML. Values use their JSON syntax."""
    return "".join(f"[{kind}.{json.dumps(name)}]\n" + format_toml_keys(
        keys) for kind, tables_by_name in tables.items() for name, keys in tables_by_name.items())


def add_default_pkey(keys):
    """Puts an InfiniBand VF without "pkeys" in the lab's default partition, as a limited member.

    "pkeys": None leaves the key out of the configuration file.
    """
    keys = {**keys, "pkeys": keys.get("pkeys", None if "gids" in keys else [0x7fff])}
    return {key: value for key, value in keys.items() if value is not None}


def has_fields(record, fields):
    return all(record[key.rstrip("_")] == value for key, value in fields.items())


def expect_clean_exit(process):
    """Stops `process` and checks its exit status, so that an undetected crash fails the test."""
    assert process.stop() in (0, -signal.SIGKILL), process.stderr_text


class Trace:
    """A running `madtun trace --json`. Keyword arguments match fields; class_ matches "class"."""

    def __init__(self, host, options):
        self.process = host.spawn("madtun", "trace", "--json", *options)
        self.process.wait_for(lambda: "madtun: tracing" in self.process.stderr_text,
                              "the subscription")

    def get_records(self, **fields):
        complete_lines = self.process.stdout_text.split("\n")[:-1]
        return [record for record in map(json.loads, complete_lines) if has_fields(record, fields)]

    def wait_for(self, **fields):
        return self.process.wait_for(lambda: self.get_records(**fields),
                                     f"a trace record with {fields}")[0]


class Daemon(ExitStack):
    """A context manager that stops all its processes on exit."""

    program = "madtund"

    def __init__(self, directory, env):
        super().__init__()
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config = self.directory / "madtun.toml"
        self.runtime_dir = self.directory / "run"
        self.process = None
        self.settings = {}  # Additional top-level keys of the configuration file.
        # The history has megabytes, and pytest keeps the directories of several runs.
        self.callback(lambda: (self.runtime_dir / "history").unlink(missing_ok=True))
        self.host = Host(self.directory, env, self)
        # Clear LD_PRELOAD, so that a guest cannot bypass the tunnel through the lab library.
        self._operator = self.host.with_env(LD_PRELOAD="", MADTUN_RUNTIME_DIR=str(self.runtime_dir))

    @property
    def operator(self):
        """The Host on which madtun runs as root."""
        return self._operator

    def configure(self, vfs, ports=None):
        """Writes the configuration. `vfs` is e.g. {"blue": {"guid": "auto", "pkeys": [0x8010]}}."""
        settings = {"runtime_dir": "run", "state_dir": "state", **self.settings}
        vfs = {name: add_default_pkey(keys) for name, keys in vfs.items()}
        self.config.write_text(format_toml_keys(settings)
                               + format_toml({"port": ports or {}, "vf": vfs}))

    def start(self, vfs=None, ports=None):
        """Starts the service. If `vfs` is None, the configuration file is not rewritten."""
        if vfs is not None:
            self.configure(vfs, ports)
        self.process = self.host.spawn(self.program, "--config", self.config)
        self.callback(expect_clean_exit, self.process)
        self.process.wait_for(lambda: "ready in" in self.log, "the ready message")
        return self

    def start_and_wait_active(self, vfs, ports=None):
        """Starts the service, and waits until every VF in `vfs` is active."""
        def get_active_vfs():
            return {vf["name"] for vf in self.get_status()["vfs"] if vf["state"] == "active"}
        self.start(vfs, ports)
        self.process.wait_for(lambda: get_active_vfs() >= set(vfs), "all VFs to be active")
        return self

    def reload(self, vfs=None, ports=None):
        """Sends SIGHUP, and waits until the service has applied or rejected the configuration."""
        if vfs is not None:
            self.configure(vfs, ports)
        reload_count = self.log.count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        self.process.wait_for(lambda: self.log.count("reloaded") > reload_count, "the reload")

    def stop(self):
        assert self.process.stop() == 0, self.log

    def kill(self):
        self.process.stop(signal.SIGKILL)

    @property
    def log(self):
        return self.process.stderr_text

    def run_cli(self, *args, check=True):
        return self._operator.run("madtun", *args, check=check)

    def get_status(self):
        return json.loads(self.run_cli("status", "--json").stdout)

    def get_vf_status(self, name):
        return {vf["name"]: vf for vf in self.get_status()["vfs"]}[name]

    def get_connections(self, *options):
        return json.loads(self.run_cli("connections", "--json", *options).stdout)["connections"]

    def wait_for(self, name, **fields):
        """Waits until the status of VF `name` matches `fields`, and returns that status."""
        def get_matching_status():
            status = self.get_vf_status(name)
            return has_fields(status, fields) and status
        return self.process.wait_for(get_matching_status, f"vf {name} to have {fields}")

    def wait_until_idle(self):
        """Waits until no port has a queued or outstanding request."""
        self.process.wait_for(
            lambda: not any(port["transactions"] for port in self.get_status()["ports"]),
            "all transactions to complete")

    def get_vf_host(self, name):
        return Host(self.directory, self._operator.env, self, ("madtun", "exec", name, "--"))

    def start_trace(self, *options):
        return Trace(self._operator, options)
