"""./run bench --roce, inside lab/vm: connection set-up time of madtun relative to ib_cm.

It needs VM_STEERING and VM_ICOUNT.
"""
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support import steering, vm  # noqa: E402
from support.connect_bench import (  # noqa: E402
    BASELINE, install_program, measure_median_us, print_setup_times)
from support.host import Host  # noqa: E402
from support.process import get_base_environment  # noqa: E402
from support.roce import RoceService  # noqa: E402

ITERATION_COUNT = 7
LOCAL_HOST, REMOTE_HOST = "192.0.2.1", "192.0.2.2"
LOCAL_VF, REMOTE_VF = "192.0.2.10", "192.0.2.20"
VFS = {"near": {"port": "rxe0", "gids": [LOCAL_VF], "rdma_cm": True, "owner": "nobody"},
       "far": {"port": "rxe1", "gids": [REMOTE_VF], "rdma_cm": True, "owner": "nobody"}}


def run_iteration(host):
    steering.unload_module(host)
    yield BASELINE, measure_median_us(host, LOCAL_HOST, host, REMOTE_HOST)
    steering.load_module(host)
    with RoceService(host.env) as service:
        service.start_and_wait_active(VFS, {name: {"device": name} for name in ("rxe0", "rxe1")})
        local_guest, remote_guest = (service.get_guest_host(name, service) for name in VFS)
        yield "Host to host, with the module and the service", \
            measure_median_us(host, LOCAL_HOST, host, REMOTE_HOST)
        yield "VF to host", measure_median_us(local_guest, LOCAL_VF, host, REMOTE_HOST)
        yield "Host to VF", measure_median_us(host, REMOTE_HOST, local_guest, LOCAL_VF)
        yield "VF to remote VF", measure_median_us(local_guest, LOCAL_VF, remote_guest, REMOTE_VF)


def main():
    install_program()
    samples = {}
    with ExitStack() as cleanup:
        host = Host(Path(tempfile.mkdtemp()), get_base_environment(), cleanup)
        vm.add_addresses(host, {"wire0": [f"{LOCAL_VF}/24"], "wire1": [f"{REMOTE_VF}/24"]})
        for _ in range(ITERATION_COUNT):
            for row, median_us in run_iteration(host):
                samples.setdefault(row, []).append(median_us)
    print_setup_times(samples)


if __name__ == "__main__":
    main()
