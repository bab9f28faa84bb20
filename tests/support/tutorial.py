"""Extracts the tutorial's commands and their expected output."""
import re
import shlex

from .process import ROOT

# Values that differ between runs: a generated GUID, and a trace line's time, PID and TID.
VOLATILE_PATTERN = re.compile(r"0x02[0-9a-f]{14}|^\d\d:\d\d:\d\d\.\d+|[pt]id \w+", re.M)


def read_blocks(heading, language):
    """Returns the text of each code block in `language` under `heading`."""
    page = (ROOT / "docs/guide/tutorial.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.M | re.S)


def parse_steps(heading):
    """Returns (command, output) for each command in the console blocks under `heading`."""
    console = "".join(read_blocks(heading, "console"))
    return [step.split("\n", 1) for step in re.split(r"^\$ ", console, flags=re.M)[1:]]


def make_script(steps, directory):
    """Sets MADTUN_DEBUG, so that the guest library prints the same notices as on a terminal."""
    return "export MADTUN_DEBUG=1\n" + "".join(
        f"{{ {command}; }} </dev/null >{shlex.quote(str(directory))}/{index}.txt 2>&1\n"
        for index, (command, _) in enumerate(steps))


def expect_outputs(steps, directory):
    assert len(steps) > 5
    for index, (command, expected) in enumerate(steps):
        actual = (directory / f"{index}.txt").read_text()
        assert VOLATILE_PATTERN.sub("*", actual) == VOLATILE_PATTERN.sub("*", expected), \
            f"$ {command}\n{actual}"
