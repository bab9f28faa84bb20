"""Selects the tests for `./run test --kernel`, and reports the deselected ones."""
from collections import Counter
from pathlib import Path

import pytest

from support.process import IN_VM

TEST_DIRECTORY = Path(__file__).parent
# The fixtures that connect hyp1 to the kernel's port. `lab` depends on the first.
KERNEL_FIXTURES = {"unstarted_lab", "module_lab"}
deselected_items = []


def pytest_collection_modifyitems(config, items):
    if not IN_VM:
        return
    for item in items:
        if item.path.parent == TEST_DIRECTORY and KERNEL_FIXTURES.isdisjoint(item.fixturenames):
            deselected_items.append(item)
        elif marker := item.get_closest_marker("not_on_kernel"):
            reason, = marker.args
            item.add_marker(pytest.mark.skip(reason=f"not on the kernel's port: {reason}"))
    # Only one lab at a time can use the kernel's port, and module_lab uses it until its module
    # ends.
    files = list(dict.fromkeys(item.path for item in items))
    items[:] = sorted((item for item in items if item not in deselected_items),
                      key=lambda item: (files.index(item.path), "module_lab" in item.fixturenames))
    config.hook.pytest_deselected(items=deselected_items)


def pytest_terminal_summary(terminalreporter):
    if deselected_items:
        terminalreporter.section("deselected, because they do not use the kernel's port")
    if terminalreporter.verbosity > 0:
        lines = [item.nodeid for item in deselected_items]
    else:
        counts = Counter(item.location[0] for item in deselected_items)
        lines = [f"{file}: {count}" for file, count in counts.items()]
    for line in lines:
        terminalreporter.line(line)
