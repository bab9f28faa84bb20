"""Network and kernel configuration of lab/vm."""
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

from .process import wait_until

UNLOAD_CM = "modprobe -r rdma_ucm rdma_cm ib_cm"
LOAD_CM = "modprobe rdma_ucm"


def run_ip_commands(host, *commands):
    """Runs `commands` in one `ip` process, because process startup is slow."""
    script = host.directory / "ip-commands"
    script.write_text("".join(command + "\n" for command in commands))
    host.run("ip", "-batch", script)


def add_addresses(host, addresses):
    """Adds `addresses`, e.g. {"wire0": ["192.0.2.10/24"]}. host.cleanup removes them."""
    pairs = [f"{address} dev {name}" for name, interface_addresses in addresses.items()
             for address in interface_addresses]
    run_ip_commands(host, *(f"address add {pair}" for pair in pairs))
    host.cleanup.callback(run_ip_commands, host,
                          *(f"address del {pair}" for pair in reversed(pairs)))


def add_vlan(host, vlan):
    """Adds a VLAN interface on both ends of the wire."""
    run_ip_commands(host, *(f"link add link wire{n} name wire{n}.{vlan} up type vlan id {vlan}"
                            for n in (0, 1)))
    host.cleanup.callback(run_ip_commands, host, *(f"link del wire{n}.{vlan}" for n in (0, 1)))


def set_default_roce_tos(host, device, tos):
    """As cma_roce_tos does, this removes the device's configfs directory afterwards."""
    configfs = Path("/sys/kernel/config")
    if not (configfs / "rdma_cm").exists():
        host.run("mount", "-t", "configfs", "none", configfs)
    directory = configfs / "rdma_cm" / device
    directory.mkdir()
    (directory / "ports/1/default_roce_tos").write_text(str(tos))
    directory.rmdir()


def wait_for_gid_index(device, gid, interface):
    """Returns the GID index. The kernel adds the entry asynchronously after the address."""
    port = Path("/sys/class/infiniband", device, "ports/1")

    def is_matching_entry(index):
        with suppress(OSError):  # The entry is unused.
            return (IPv6Address((port / f"gids/{index}").read_text().strip()) == IPv6Address(gid)
                    and (port / f"gid_attrs/ndevs/{index}").read_text().strip() == interface)
    return wait_until(lambda: list(filter(is_matching_entry, range(32))),
                      f"{gid} on {interface}")[0]
