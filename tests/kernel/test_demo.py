"""./run demo --infiniband, which checks the output of each of its steps."""
from contextlib import ExitStack

from support import steering, vm
from support.host import Host
from support.process import BUILD, ROOT, TIMEOUT_SECONDS, get_base_environment


def test_infiniband_demo_succeeds(tmp_path):
    with ExitStack() as cleanup:
        host = Host(tmp_path, {**get_base_environment(), "MADTUN_BUILD": str(BUILD)}, cleanup)
        cleanup.callback(host.run, *vm.UNLOAD_CM.split())
        with steering.use_module(host):
            demo = host.spawn(ROOT / "lab/demo-infiniband")
            assert demo.wait(4 * TIMEOUT_SECONDS) == 0, demo.stdout_text + demo.stderr_text
            assert "no_neighbor" in demo.stdout_text
