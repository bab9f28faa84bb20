"""Helpers shared by tests/record_release.py and the tests that check a build against its record."""
import json
import re
import shutil
import ssl
import subprocess
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import mads
from .host import Host
from .lab import NODES
from .process import TIMEOUT_SECONDS, get_base_environment

JSON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number",
              bool: "boolean", type(None): "null"}
STATE_FILES = ("vfs.json", "suspended.json", "state.json", "state.db")
NOTICE = 16  # The tunnel command.
NODE_NAME = "node1"  # In the mock Kubernetes cluster.


def load_json(path):
    return json.loads(path.read_text())


def add_default_pkeys(config_text):
    """The changelog's upgrade step: a [vf] table with no pkeys and no gids is given 0x7fff."""
    def add_pkeys(table):
        has_keys = re.search(r"^(pkeys|gids)\b", table[2], re.M)
        return table[0] if has_keys else f"{table[1]}pkeys = [0x7fff]\n{table[2]}"
    return re.sub(r"^(\[vf\..*\n)((?:(?!\[).*\n)*)", add_pkeys, config_text, flags=re.M)


def restore_state(daemon, directory):
    """Copies the configuration and the state files that `directory` contains to the daemon."""
    (daemon.directory / "state").mkdir()
    daemon.config.write_text(add_default_pkeys((directory / "madtun.toml").read_text()))
    for name in STATE_FILES:
        if (directory / name).exists():
            shutil.copy(directory / name, daemon.directory / "state")
    return daemon


def start_from_record(daemon, record_directory):
    """Starts the service as an upgrade does, and waits until each VF has its recorded state."""
    shutil.copy(record_directory / "trace.pcapng", daemon.directory)
    restore_state(daemon, record_directory).start()
    for name, vf in load_json(record_directory / "vf-show.json").items():
        daemon.wait_for(name, state=vf["state"], reason=vf["reason"])
    return daemon


def generate_traffic(daemon):
    """Populates each list of counters, response times, wait times and drops."""
    guest = daemon.get_vf_host("red").open_peer()
    guest.query_sa(mads.make_node_query())
    guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33), NODES["peer"].lid)


def get_flags(daemon, command):
    """Returns a set such as {"--count N", "-c N", "--json"}, where N denotes any value."""
    text = daemon.host.with_env(LD_PRELOAD="").run(*command.split(), "--help").stdout
    return {name + " N" * bool(value)
            for short, long, value in re.findall(r"^  (?:(-.) \[ )?(--[\w-]+)(?: \])?( [A-Z]+\b)?",
                                                 text, re.M)
            for name in (short, long) if name}


def parse_json_documents(text):
    """Parses one JSON document, or one per line."""
    try:
        return [json.loads(text)]
    except json.JSONDecodeError:
        return [json.loads(line) for line in text.splitlines()]


def get_command_schema(daemon, command_line):
    """Returns the exit status, failure code, and JSON types by path, such as ".vfs[].name"."""
    types_by_path = defaultdict(set)

    def collect_types(path, value):
        types_by_path[path or "."].add(JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for key, item in value.items():
                collect_types(f"{path}.{key}", item)
        elif isinstance(value, list):
            for item in value:
                collect_types(path + "[]", item)
    result = daemon.run_cli(*command_line.split(), check=False)
    documents = parse_json_documents(result.stdout)
    for document in documents:
        collect_types("", document)
    return {"status": result.returncode, "code": documents[-1].get("code"), "fields": types_by_path}


def get_metric_schema(daemon):
    """Returns the type of each metric family, and the label names of each sample."""
    text = daemon.run_cli("metrics").stdout
    labels = defaultdict(set)
    for name, label_text in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.M):
        labels[name].update(re.findall(r'(\w+)="', label_text))
    return {"types": dict(re.findall(r"^# TYPE (\w+) (\w+)$", text, re.M)), "labels": labels}


def run_libvirt_hook(daemon, source_directory, operation, domain_xml):
    """Calls the hook of `source_directory` as libvirt does. Its notes are in DIRECTORY/notes."""
    env = {**get_base_environment(), "MADTUN_RUNTIME_DIR": str(daemon.runtime_dir),
           "MADTUN_HOOK_DIR": str(daemon.directory / "notes")}
    result = subprocess.run(
        [source_directory / "integrations/libvirt/libvirt-hook", "guest", operation,
         "end" if operation == "release" else "begin", "-"],
        input=domain_xml, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stderr) == (0, "")


def start_agent(daemon, vf_name):
    """Runs madtun-agent with the VF's socket as its channel. Its files are in DIRECTORY/agent."""
    return Host(daemon.directory, get_base_environment(), daemon).spawn(
        "madtun-agent", "--no-device", "--channel", f"run/vf/{vf_name}/madtun.sock",
        "--socket", "agent/agent.sock")


def start_mock_api_server(daemon, claims):
    """Serves the ResourceClaims of `claims`, keyed by name, on loopback. Returns the URL."""
    credentials = daemon.directory / "credentials"
    credentials.mkdir()
    (credentials / "token").write_text("token")
    Host(credentials, get_base_environment(), daemon).run(
        *"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api "
         "-addext subjectAltName=IP:127.0.0.1 -keyout key -out ca.crt".split())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            document = {"items": []} if name.startswith("leases?") else claims.get(name)
            body = json.dumps(document or {"details": {"name": name}}).encode()
            self.send_response(200 if document else 404)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(credentials / "ca.crt", credentials / "key")
    server = daemon.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
    daemon.callback(server.shutdown)
    return f"https://127.0.0.1:{server.server_port}"


def start_kubernetes_driver(daemon, claims):
    """Runs madtun-dra against a mock API server. Its files are in DIRECTORY/claims and /cdi."""
    (daemon.directory / "registry").mkdir()
    driver = Host(daemon.directory, {**get_base_environment(), "no_proxy": "*"}, daemon).spawn(
        "madtun-dra", "--node", NODE_NAME, "--api-server", start_mock_api_server(daemon, claims),
        "--credentials", "credentials", "--runtime-dir", daemon.runtime_dir,
        "--state-dir", "claims", "--cdi-dir", "cdi", "--registry-dir", "registry")
    driver.wait_for((daemon.directory / "registry/madtun.sock").exists, "its socket existed")
    return driver
