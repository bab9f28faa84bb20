"""The SR-IOV adapters of lab/pci, accessed directly rather than through madtun."""
import fcntl
import json
import os
import struct
from contextlib import ExitStack, contextmanager
from pathlib import Path

PCI = Path("/sys/bus/pci")
# From linux/vfio.h.
SET_IOMMU, GROUP_SET_CONTAINER, GROUP_GET_DEVICE_FD, TYPE1_IOMMU = 0x3b66, 0x3b68, 0x3b6a, 1


def to_colon_guid(guid):
    """Formats `guid` as `ip link` does."""
    return int(guid, 16).to_bytes(8, "big").hex(":")


class Adapter:
    def __init__(self, host, address):
        self.host, self.address = host, address
        self.device = PCI / "devices" / address
        self.interface, = os.listdir(self.device / "net")

    def create_functions(self, count):
        for function_count in (0, count):
            (self.device / "sriov_numvfs").write_text(str(function_count))
        return [Function(self, index) for index in range(count)]

    def get_function_settings(self):
        """Returns the settings of each function, as reported by `ip link`."""
        link, = json.loads(self.host.run("ip", "-json", "link", "show", self.interface).stdout)
        return link["vfinfo_list"]


class Function:
    def __init__(self, adapter, index):
        self.adapter, self.index = adapter, index
        self.address = (adapter.device / f"virtfn{index}").readlink().name
        self.device = PCI / "devices" / self.address

    def set_link_options(self, *args):
        self.adapter.host.run("ip", "link", "set", self.adapter.interface, "vf", self.index, *args)

    def expect_settings(self, link_state, guid=None, **other_settings):
        expected = {"link_state": link_state, **other_settings}
        if guid:
            expected |= dict.fromkeys(("node guid", "port guid"), to_colon_guid(guid))
        actual = self.adapter.get_function_settings()[self.index]
        actual["vlan"] = actual["vlan_list"][0].get("vlan", 0)
        assert {key: actual[key] for key in expected} == expected

    @property
    def driver(self):
        return (self.device / "driver").readlink().name

    @property
    def driver_guid(self):
        text = (self.device / "infiniband/fake/node_guid").read_text()
        return "0x" + text.strip().replace(":", "")

    @property
    def driver_mac(self):
        return (self.device / "net" / self.interface / "address").read_text().strip()

    @property
    def interface(self):
        name, = os.listdir(self.device / "net")
        return name

    def bind(self, driver):
        if not (PCI / "drivers" / driver).exists():
            self.adapter.host.run("modprobe", "-a", driver, "vfio_iommu_type1")
        (self.device / "driver_override").write_text(driver)
        (self.device / "driver/unbind").write_text(self.address)
        (PCI / "drivers" / driver / "bind").write_text(self.address)

    @contextmanager
    def open_vfio(self):
        """Keeps the function open through VFIO, like QEMU. It must be bound to vfio-pci."""
        with ExitStack() as descriptors:
            def close_on_exit(descriptor):
                descriptors.callback(os.close, descriptor)
                return descriptor
            container = close_on_exit(os.open("/dev/vfio/vfio", os.O_RDWR))
            group_number = (self.device / "iommu_group").readlink().name
            group = close_on_exit(os.open(f"/dev/vfio/{group_number}", os.O_RDWR))
            fcntl.ioctl(group, GROUP_SET_CONTAINER, struct.pack("i", container))
            fcntl.ioctl(container, SET_IOMMU, TYPE1_IOMMU)
            close_on_exit(fcntl.ioctl(group, GROUP_GET_DEVICE_FD,
                                      bytearray(self.address.encode() + b"\0")))
            yield


@contextmanager
def enable_driver_quirk(quirk):
    """Sets the fakehca module parameter `quirk` for the duration of the context."""
    parameter = Path("/sys/module/fakehca/parameters", quirk)
    parameter.write_text("1")
    try:
        yield
    finally:
        parameter.write_text("0")
