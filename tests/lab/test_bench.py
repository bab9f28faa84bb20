"""Checks that the benchmark runs and verifies its responses. Its results are not evaluated."""
import json
import re
import subprocess
import sys

from support.process import ROOT


def test_quick_run_reports_every_documented_row():
    output = subprocess.check_output(
        [sys.executable, "-B", ROOT / "tests/bench/bench.py", "--quick", "--runs", "1", "--json"])
    page = (ROOT / "docs/reference/performance.md").read_text()
    tables = "".join(re.findall(r"^\| Work \|.*\n.*\n((?:\|.*\n)+)", page, re.M))
    results = json.loads(output)["results"]
    assert {result["work"] for result in results} == set(re.findall(r"^\| (.*?) \|", tables, re.M))
    for result in results:
        assert result["median"] > 0 or result["name"] in ("idle", "relaunch_cpu"), result
