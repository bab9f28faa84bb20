"""Prepares the VM for the installation of a DKMS package."""
import os
import shutil
from pathlib import Path

from .process import BUILD

MODULES = Path("/lib/modules")


def prepare_dkms(system):
    """Provides dkms, the kernel's headers and a writable /lib/modules, until system.cleanup.

    That directory has only the InfiniBand core, because depmod would take minutes for all modules.
    """
    release = os.uname().release
    kernel = Path(Path("/run/vm/kernel").read_text().strip())
    system.run("cp", "-a", *(BUILD / "dkms" / name for name in ("etc", "usr")), "/")
    Path("/var/lib/dkms").mkdir(exist_ok=True)
    system.run("mount", "-t", "tmpfs", "-o", "mode=755", "modules", MODULES)
    system.cleanup.callback(system.run, "umount", MODULES)
    source, target = kernel / "lib/modules" / release, MODULES / release
    core = "kernel/drivers/infiniband/core"
    shutil.copytree(source / core, target / core)
    for name in ("modules.order", "modules.builtin", "modules.builtin.modinfo"):
        shutil.copy(source / name, target)
    (target / "build").symlink_to(kernel / f"headers/usr/src/linux-headers-{release}")
