"""The madtun_cm module, which lab/vm builds if VM_STEERING is set."""
import os
from contextlib import contextmanager
from pathlib import Path

MODULE_FILE = Path("/run/vm/madtun_cm.ko")
DEVICE = Path("/dev/madtun_cm")
SYSFS_DIRECTORY = Path("/sys/module/madtun_cm")


def get_rule_count():
    return int((SYSFS_DIRECTORY / "parameters/rule_count").read_text())


def load_module(host):
    assert MODULE_FILE.exists(), "the module is not built; set VM_STEERING=unloaded for lab/vm"
    host.run("insmod", MODULE_FILE)


def unload_module(host):
    if SYSFS_DIRECTORY.exists():
        host.run("rmmod", "madtun_cm")


@contextmanager
def expect_no_kernel_warning():
    log_fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    os.lseek(log_fd, 0, os.SEEK_END)
    with open(log_fd, "rb", buffering=0) as log:
        yield
        text = b"".join(iter(lambda: log.read(8192), None)).decode(errors="replace")
    assert not any(word in text for word in ("BUG:", "WARNING:", "Oops", "Call Trace")), text


@contextmanager
def use_module(host):
    """Loads ib_cm first, so that it has every port's CM, and then the module."""
    with expect_no_kernel_warning():
        unload_module(host)
        host.run("modprobe", "-r", "rdma_ucm", "rdma_cm", "ib_cm")
        host.run("modprobe", "rdma_ucm")
        load_module(host)
        try:
            yield
        finally:
            unload_module(host)
