"""Option values: all options of one type accept the same forms and give the same error."""
import time

import pytest

DURATION_OPTIONS = ["vf wait blue --timeout", "ping blue --timeout", "ping blue --interval",
                    "top --interval"]


def assert_value_rejected(daemon, command_line, value, expected):
    *args, option = command_line.split()
    result = daemon.run_cli(*args, f"{option}={value}", check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(
        f'madtun: {option}: "{value}" is not valid; expected {expected}')


@pytest.mark.parametrize("command_line", DURATION_OPTIONS)
def test_valid_duration_passes_option_parsing(daemon, command_line):
    for value in ("2", "0.5", ".5", "5e-1", "86400"):
        result = daemon.run_cli(*command_line.split(), value, check=False)
        assert result.returncode == 1 and "is not running" in result.stderr, value


@pytest.mark.parametrize("command_line", DURATION_OPTIONS)
def test_invalid_duration_is_reported_with_option_and_value(daemon, command_line):
    for value in ("-1", "0,5", "1ms", "m", "2d", "nan", "inf", "1e999", "86401"):
        assert_value_rejected(daemon, command_line, value, "seconds, from 0")


@pytest.mark.parametrize("command_line, value, expected", [
    ("trace --count", "0", "a number from 1 up"),
    ("trace --drops --last", "1.5", "a number from 1 up"),
    ("stats --watch --count", "x", "a number from 1 up"),
    ("explain --vf blue sa get path --lid", "0x10000", "a number from 0 to 65535"),
    ("explain --vf blue sa get path --mgid", "ff12", "a GID"),
    ("trace --peer", "0", "a port's LID, GUID or GID"),
])
def test_invalid_value_is_reported_before_connecting(daemon, command_line, value, expected):
    assert_value_rejected(daemon, command_line, value, expected)


def test_vf_wait_with_fractional_timeout_fails_after_that_time(lab, daemon):
    daemon.start_and_wait_active({"blue": {}})
    daemon.run_cli("vf", "suspend", "blue")
    start_time = time.monotonic()
    result = daemon.run_cli("vf", "wait", "blue", "--timeout", "0.5", check=False)
    assert result.returncode == 1 and "vf blue is still" in result.stderr
    assert 0.5 <= time.monotonic() - start_time < 20
