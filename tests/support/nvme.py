"""An NVMe over RDMA target and initiator in the VM's kernel, as a user of the host's CM."""
from contextlib import ExitStack
from pathlib import Path

from .process import wait_until

CONFIGFS = Path("/sys/kernel/config")
FIRST_BLOCK = "x" * 4096


class NvmeDisk(ExitStack):
    """Exports a RAM disk at `target_address`. The context's exit removes all of it."""

    def __init__(self, host, target_address):
        super().__init__()
        self._host, self._target_address = host, target_address
        host.run("modprobe", "-a", "configfs", "brd", "nvmet_rdma", "nvme_rdma")
        self.callback(host.run, "modprobe", "-r", "nvme_rdma", "nvmet_rdma")
        if not CONFIGFS.is_mount():
            host.run("mount", "-t", "configfs", "none", CONFIGFS)
            self.callback(host.run, "umount", CONFIGFS)
        Path("/dev/ram0").write_text(FIRST_BLOCK)
        subsystem, port = CONFIGFS / "nvmet/subsystems/disk", CONFIGFS / "nvmet/ports/1"
        self._create_item(subsystem, attr_allow_any_host=1)
        self._create_item(subsystem / "namespaces/1", device_path="/dev/ram0", enable=1)
        self._create_item(port, addr_trtype="rdma", addr_adrfam="ipv4", addr_traddr=target_address,
                          addr_trsvcid=4420)
        (port / "subsystems/disk").symlink_to(subsystem)
        self.callback((port / "subsystems/disk").unlink)
        self.callback(self._disconnect)

    def _create_item(self, directory, **attributes):
        directory.mkdir()
        self.callback(directory.rmdir)
        for name, value in attributes.items():
            (directory / name).write_text(str(value))

    def _disconnect(self):
        for path in Path("/sys/class/nvme").glob("*/delete_controller"):
            path.write_text("1")

    def connect(self, source_address):
        """Replaces the controller, so that each call makes new CM connections."""
        self._disconnect()
        with open("/dev/nvme-fabrics", "r+b", buffering=0) as fabrics:
            fabrics.write(f"transport=rdma,nqn=disk,traddr={self._target_address},trsvcid=4420,"
                          f"host_traddr={source_address},keep_alive_tmo=600".encode())
        self.expect_readable()

    def expect_readable(self):
        def read_first_block():
            return any(self._host.run("dd", f"if={device}", "bs=4096", "count=1", "iflag=direct",
                                      check=False).stdout == FIRST_BLOCK
                       for device in Path("/dev").glob("nvme*n1"))
        wait_until(read_first_block, "the first block of the NVMe namespace")
