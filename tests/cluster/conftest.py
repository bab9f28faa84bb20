"""One cluster shared by all tests. Its node runs madtund and the shipped DaemonSet."""
import os
import shutil
import subprocess

import pytest

from support.cluster import INTEGRATION, MANIFESTS, PORTS, Cluster
from support.daemon import Daemon
from support.host import Host
from support.process import BUILD, get_base_environment

# The lab's adapters are not in sysfs, so each gets an entry that links to a real PCI device.
ADD_PCI_LINKS = """mount -t tmpfs none /sys/class; index=0
for device in /sys/devices/pci0000:00/0000:*; do
    mkdir -p /sys/class/infiniband/ibsim$index
    ln -s $device /sys/class/infiniband/ibsim$((index++))/device
done
exec "$@" """


def build_tools_image(directory):
    """Builds the image of the example pod, with a shell and the stock tools."""
    programs = directory / "tools/bin"
    programs.mkdir(parents=True)
    for name in ("busybox", "ibstat", "saquery"):
        shutil.copy(shutil.which(name, path=get_base_environment()["PATH"]), programs)
    for name in ("sh", "find", "id", "sleep"):
        (programs / name).symlink_to("busybox")
    with open(directory / "tools.tar", "wb") as image:
        subprocess.run([INTEGRATION / "pack-image", programs.parent, "localhost/infiniband-diags:1",
                        "/bin/sh"], stdout=image, check=True)
    return image.name


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    """It has two adapters, and uses the first."""
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1,hyp2").env) as daemon:
        daemon.host = Host(daemon.directory, daemon.host.env, daemon,
                           ("unshare", "--mount", "bash", "-ec", ADD_PCI_LINKS, "bash"))
        yield daemon.start({}, {"ib0": PORTS["ib0"]})


@pytest.fixture(scope="module")
def cluster(service, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        # As under the systemd unit, the control socket is not owned by root.
        os.chown(service.runtime_dir / "control.sock", 999, 999)
        cluster.node.run("mount", "--mkdir", "--bind", service.runtime_dir, "/run/madtun")
        cluster.host.run(INTEGRATION / "build-image", "driver.tar", BUILD / "bin/madtun-dra")
        cluster.import_image("driver.tar")
        cluster.import_image(build_tools_image(cluster.directory))

        cluster.run_kubectl("label", "node", "node1", "madtun=true")
        cluster.run_kubectl("apply", "--filename", MANIFESTS / "driver.yaml",
                            "--filename", MANIFESTS / "example-classes.yaml")
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.apply(*({"apiVersion": "v1", "kind": "Namespace",
                         "metadata": {"name": name, "labels": restricted}}
                        for name in ("blue", "red", "unlisted")))
        cluster.wait_for(lambda: cluster.get_objects("resourceslices"), "the node's ResourceSlices")
        yield cluster
