"""The lab inside lab/vm, where programs on hyp1 use a real kernel port instead of a preload."""
from pathlib import Path

from .host import Host
from .lab import Lab
from .process import IN_VM, read_existing, wait_until


def make_lab(directory):
    return (KernelLab if IN_VM else Lab)(directory)


class KernelLab(Lab):
    """Each kernel adapter is a lab/kernel relay that is connected to a node of the fabric."""

    def start(self, *net, **options):
        assert Path("/dev/madproxy").exists(), \
            "the madproxy module is not loaded; use ./run test --kernel"
        super().start(*net, **options)
        self.relay = self.add_adapter("ibsim0", "hyp1")
        return self

    def start_sm(self, *options):
        """Also waits until the relay has propagated the active port state to the kernel."""
        def is_any_port_initializing():
            states = Path("/sys/class/infiniband").glob("ibsim*/ports/1/state")
            return any(text.split()[1] in ("INIT", "ARMED")
                       for text in read_existing(states, Path.read_text))
        super().start_sm(*options)
        wait_until(lambda: not is_any_port_initializing(), "the kernel's ports to be active")

    def add_adapter(self, device, node):
        """Returns the relay process. The adapter is removed when that process exits."""
        relay = self._make_host_without_preload(node, self).spawn("madtun-relay", device)
        relay.wait_for(lambda: "ready" in relay.stdout_text, "the adapter to be registered")
        return relay

    def reset_adapter(self):
        """Removes and adds hyp1's adapter, while the fabric and its SM keep running."""
        self.relay.stop()
        self.relay = self.add_adapter("ibsim0", "hyp1")

    def remove_adapters(self):
        self.relay.stop()
        super().remove_adapters()

    def get_node(self, name, cleanup=None):
        if name == "hyp1":
            return self._make_host_without_preload(name, cleanup or self)
        return super().get_node(name, cleanup)

    def _make_host_without_preload(self, node, cleanup):
        return Host(self.directory, {**self._env, "SIM_HOST": node}, cleanup)
