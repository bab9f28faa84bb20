"""Runs librdmacm calls in tests/vm/cm_probe.cpp, to compare a VF's results with the kernel's.

A scenario is a function of two Probes: the subject, and its peer.
"""
import shutil
import subprocess
import tempfile
from pathlib import Path

from .process import BUILD

PORT = 7900


def copy_probe(cleanup):
    """Returns a copy of cm_probe that any user can run."""
    directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    directory.chmod(0o755)
    return shutil.copy(BUILD / "tests/cm_probe", directory)


class Probe:
    """A cm_probe process. Each command and its result are appended to `transcript`."""

    def __init__(self, host, program, role="subject"):
        self.process = host.spawn(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.role, self.transcript = role, []

    def execute_unrecorded(self, command):
        print(command, file=self.process.stdin, flush=True)
        result = self.process.stdout.readline()
        assert result, f"cm_probe exited at {command!r}: {self.process.stderr_text}"
        return result.strip()

    def record(self, description, result):
        self.transcript.append(f"{self.role}: {description} -> {result}")

    def execute(self, *commands):
        """Returns the result of the last command."""
        for command in commands:
            result = self.execute_unrecorded(command)
            self.record(command, result)
        return result

    def execute_and_get_event(self, command):
        """Returns the event, or the errno if the command fails."""
        result = self.execute(command)
        return self.execute("get_event request") if result == "ok" else result


def resolve_route(client, source, destination, options=(), space="tcp"):
    """Creates the id "client". Returns whether it has a route."""
    client.execute(f"create client {space}", *(f"set_option client {option}" for option in options))
    has_route = "ADDR_RESOLVED" in client.execute_and_get_event(
        f"resolve_addr client {source} {destination} {PORT} 5000") and \
        "ROUTE_RESOLVED" in client.execute_and_get_event("resolve_route client 1000")
    client.execute("describe client")
    return has_route


def send_request(client, server, source, destination, options=(), space="tcp"):
    """Returns whether the server received the request, as its id "request"."""
    server.execute(f"create listener {space}", f"bind listener {destination} {PORT}",
                   "listen listener")
    return resolve_route(client, source, destination, options, space) and \
        client.execute("create_qp client", "connect client") == "ok" and \
        "CONNECT_REQUEST" in server.execute("get_event request")


def connect(client, server, source, destination, options=()):
    if not send_request(client, server, source, destination, options):
        return
    server.execute("describe request", "create_qp request", "accept request")
    for probe, name in ((client, "client"), (server, "request")):
        probe.execute("get_event", *(f"init_qp_attr {name} {state}" for state in (1, 2, 3)),
                      f"query_qp {name}")
    client.execute("disconnect client")
    server.execute("get_event", "disconnect request")
    client.execute("get_event")


def connect_to_peer(source, destination, *options):
    return lambda subject, peer: connect(subject, peer, source, destination, options)


def accept_from_peer(source, destination, *options):
    return lambda subject, peer: connect(peer, subject, source, destination,
                                         ("ack_timeout 14", *options))


def resolve(source, destination, *options):
    return lambda subject, peer: resolve_route(subject, source, destination, options)


def execute(*commands):
    return lambda subject, peer: subject.execute(*commands)


def exchange_sidr(client, server, source, destination, space="udp"):
    if send_request(client, server, source, destination, space=space):
        server.execute("describe request", "create_qp request", "accept request")
        client.execute("get_event", "query_qp client")


def reject_request(client, server, source, destination):
    if send_request(client, server, source, destination):
        server.execute("reject request")
        client.execute("get_event")
