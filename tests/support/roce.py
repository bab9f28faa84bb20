"""VFs with rdma_cm on rxe0 of lab/vm, whose guests can access only the uverbs device."""
from pathlib import Path

from . import vm
from .rdma import RdmaService


class RoceService(RdmaService):
    def start_with_cm_ownership(self, vfs, ports):
        """Starts before ib_cm is loaded, so that ib_cm owns CM only on the other adapters."""
        self.host.run(*vm.UNLOAD_CM.split())
        self.start_and_wait_active({name: {"rdma_cm": True, "owner": "nobody", **keys}
                                    for name, keys in vfs.items()},
                                   {name: {"device": name, "own_cm": True} for name in ports})
        self.host.run(*vm.LOAD_CM.split())
        for device_node in (*Path("/dev/infiniband").glob("umad*"),
                            Path("/dev/infiniband/rdma_cm")):
            self.callback(device_node.chmod, device_node.stat().st_mode)
            device_node.chmod(0o600)
        return self
