"""`madtun top`, without a terminal and inside tmux."""
import json
import re
import shlex
import threading
from contextlib import contextmanager

import pytest

from support import mads, sa
from support.daemon import Daemon
from support.lab import NODES
from support.process import wait_until

PEER = NODES["peer"]
BLUE = "0x0002c903aa000001"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff], "max_groups": 2},
       "red": {"guid": "auto", "pkeys": [0x8020]},
       "slow": {"guid": "auto", "pkeys": [0x8010], "rate": 20},
       "green": {"guid": "auto", "pkeys": [0x8030]},
       **{f"idle{number:02}": {"guid": "shared"} for number in range(30)}}
HEADINGS = ["VF", "PORT", "STATE", "MAD/s", "REFUSED/s", "REASON", "THROTTLED", "SA COST/s",
            "CACHE", "LATENCY", "QUOTA"]


@contextmanager
def run_repeatedly(action):
    stop_event = threading.Event()

    def repeat_action():
        while not stop_event.wait(0.02):
            action()
    thread = threading.Thread(target=repeat_action)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@pytest.fixture(scope="module")
def loaded_daemon(module_lab, tmp_path_factory):
    """A daemon on which blue queries a cached path, red is refused, and slow exceeds its rate."""
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        daemon.start(VFS, {"ib": {"path_cache": 3600}})
        daemon.run_cli("vf", "wait", "blue", "red", "slow")
        daemon.wait_for("green", reason="pkey_missing")
        blue, red, slow = (daemon.get_vf_host(name).open_peer() for name in ("blue", "red", "slow"))
        path_query = mads.make_path_query(mads.make_gid(BLUE), mads.make_gid(PEER.guid))
        blue.query_sa_batch([sa.make_join(sa.make_broadcast_mgid(0x10), mads.make_gid(BLUE)),
                             path_query])

        def send_refused_mads():
            for mad in [mads.make_vendor_mad()] * 3 + [mads.Mad(mads.PMA, mads.GET, 0x12)]:
                red.send_and_receive(mad, PEER.lid)
        with (run_repeatedly(lambda: blue.query_sa(path_query)), run_repeatedly(send_refused_mads),
              run_repeatedly(
                  lambda: slow.query_sa_batch([mads.make_sa_request(mads.GET, 0x01)] * 20, 4))):
            yield daemon


class Terminal:
    """A private tmux server, which runs in the foreground."""

    def __init__(self, daemon, directory, columns, lines, command, locale="C.UTF-8"):
        self._host = daemon.host.with_env(LD_PRELOAD="", LC_ALL="C.UTF-8", SHELL="/bin/sh",
                                          MADTUN_RUNTIME_DIR=str(daemon.runtime_dir))
        self._socket = directory / "tmux"
        self._server = self._host.spawn("tmux", "-S", self._socket, "-f", "/dev/null", "-D")
        self._server.wait_for(self._socket.exists, "the tmux socket")
        self.run_tmux("new-session", "-d", "-x", columns, "-y", lines,
                      f"LC_ALL={shlex.quote(locale)} {command}; echo exit status $?; read line")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop()

    def run_tmux(self, *args):
        return self._host.run("tmux", "-N", "-S", self._socket, *args).stdout

    def capture_lines(self):
        return self.run_tmux("capture-pane", "-p").splitlines()

    def wait_for_screen(self, pattern):
        """Waits until the screen matches `pattern`, and returns its lines."""
        def get_matching_screen():
            screen = "\n".join(self.capture_lines())
            return re.search(pattern, screen, re.M) and screen.split("\n")
        return wait_until(get_matching_screen, lambda: "\n".join([pattern, *self.capture_lines()]))


def test_json_sample_has_per_vf_rates(loaded_daemon):
    def take_sample():  # The cache may still be invalidated while the new VFs activate.
        vfs = {vf["name"]: vf
               for vf in json.loads(loaded_daemon.run_cli("top", "--json").stdout)["vfs"]}
        has_activity = len(vfs["red"]["refusals"]) > 1 and vfs["slow"]["sa_response_seconds"]
        return has_activity and vfs["blue"]["cache_hits"] == 1 and vfs
    vfs = wait_until(take_sample, "activity on every VF, and only cache hits on blue")
    blue, red, slow = vfs["blue"], vfs["red"], vfs["slow"]
    assert blue["mads_per_second"] > 0 == blue["refusals_per_second"] == blue["throttled"]
    assert blue["sa_cost_per_second"] == 0
    assert {"name": "groups", "used": 1, "limit": 2} in blue["quotas"]
    assert red["refusals_per_second"] == pytest.approx(red["mads_per_second"])
    assert red["main_refusal"] == "class_not_allowed" and red["cache_hits"] is None
    assert set(red["refusals"]) == {"class_not_allowed", "diagnostics_off"}
    assert 0 < slow["throttled"] <= 1 and 0 < slow["sa_cost_per_second"] < 30
    assert slow["sa_response_seconds"] > 0
    assert (vfs["green"]["reason"], vfs["idle00"]["mads_per_second"]) == ("pkey_missing", 0)


def test_output_without_terminal_is_one_sorted_sample(loaded_daemon):
    def take_sample(column):  # Red's guest may not have been scheduled in so short an interval.
        text = loaded_daemon.run_cli("top", "--sort", column, "--interval", 0.3).stdout
        return ("class_not_allowed" in text or "diagnostics_off" in text) and text
    for column, first_vf in (("refused", "red"), ("state", "green"), ("quota", "blue")):
        text = wait_until(lambda: take_sample(column), "a refusal on red")
        heading, *rows = (re.split(r"  +", line) for line in text.splitlines())
        assert (heading, len(rows), rows[0][0]) == (HEADINGS, len(VFS), first_vf)
    assert rows[0][-1] == "50% groups" and "\x1b" not in text
    assert len(loaded_daemon.run_cli("top", "--json", "--count", 3, "--interval",
                                     0.01).stdout.splitlines()) == 3


def test_usage_error_is_reported_without_service(daemon):
    for args in ("--sort size", "--interval 0", "--count 0"):
        assert daemon.run_cli("top", *args.split(), check=False).returncode == 2
    assert "is not running" in daemon.run_cli("top", check=False).stderr


def test_screen_responds_to_resize_and_keys(loaded_daemon, tmp_path):
    with Terminal(loaded_daemon, tmp_path, 160, 20,
                  "madtun top --interval 0.3 --sort refused") as terminal:
        screen = terminal.wait_for_screen(r"^slow .*[▁-█]{2}")
        assert re.split(r"  +", screen[1]) == ["VF", *HEADINGS[2:-1], "HISTORY", "QUOTA"]
        assert screen[0].startswith("34 VFs (1 not active)")
        terminal.wait_for_screen(r"QUOTA\nred .* class_not_allowed ")
        terminal.wait_for_screen(r"^red on ib: active, class_not_allowed [\d.]+/s, diagnostics_off")

        terminal.run_tmux("resize-window", "-x", 40, "-y", 12)
        screen = terminal.wait_for_screen(r"^VF +MAD/s REF/s THROT .{,16}$")
        assert len(screen) == 12 and screen[-1].startswith("q quit")
        terminal.run_tmux("send-keys", "Left", "Left")
        terminal.wait_for_screen(r"STATE.*\ngreen +pkey_missing")
        terminal.run_tmux("send-keys", "<", "<", "r")
        terminal.wait_for_screen(r"^VF .*\nslow ")
        terminal.run_tmux("send-keys", "End")
        terminal.wait_for_screen(r"^blue on ib: active\nmemory .* of ")
        terminal.run_tmux("resize-window", "-x", 3, "-y", 2)
        terminal.run_tmux("resize-window", "-x", 80, "-y", 24)
        terminal.wait_for_screen(r"^blue on ib: active\n.*groups 1 of 2")
        terminal.wait_for_screen(
            r"^VF +MAD/s REF/s REASON +THROT SA/s CACHE LATENCY HISTORY +QUOTA$")
        terminal.run_tmux("send-keys", "q")
        assert not any(terminal.wait_for_screen("^exit status 0$")[1:])


def test_ascii_and_dumb_terminals_are_supported(loaded_daemon, tmp_path):
    command = "madtun top --interval 0.3 --sort latency; TERM=dumb madtun top --interval 0.01"
    with Terminal(loaded_daemon, tmp_path, 160, 50, command, locale="C") as terminal:
        assert "".join(terminal.wait_for_screen(r"^slow .*s +[-_.:=+*# ]*#")).isascii()
        terminal.run_tmux("send-keys", "q")
        assert re.split(r"  +", terminal.wait_for_screen("^exit status 0$")[0]) == HEADINGS


def test_top_survives_service_restart(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp2").env) as daemon:
        daemon.start({"one": {"guid": "shared"}})
        with Terminal(daemon, tmp_path, 80, 24, "madtun top --interval 0.1") as terminal:
            terminal.wait_for_screen("^1 VF,")
            daemon.stop()
            assert not any("one" in line for line in terminal.wait_for_screen("is not running")[1:])
            daemon.start({})
            terminal.wait_for_screen("^0 VFs,")
