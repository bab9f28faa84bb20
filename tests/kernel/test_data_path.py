"""The UD and RC transports of lab/kernel's module, without the service."""
import pytest

from support.infiniband import Subnet, expect_rping, start_rping
from support.process import BUILD
from support.rdma import wait_for_text

DELIVERED = "1 receives, 1025 bytes, success\n"
RETRIES_EXCEEDED = "transport retry counter exceeded"
# The status of the sender's completion, for each transport and wrong parameter.
FAULTS = {**{("ud", fault): "success" for fault in ("DLID", "DGID", "P_Key", "QPN", "Q_Key")},
          **{("multicast", fault): "success" for fault in ("DLID", "DGID", "P_Key", "Q_Key")},
          **{("rc", fault): RETRIES_EXCEEDED
             for fault in ("DLID", "DGID", "P_Key", "QPN", "PSN", "MTU")},
          ("ud", "MTU"): "local length error", ("rc", "R_Key"): "remote access error"}


@pytest.fixture(scope="module")
def subnet(module_lab):
    with Subnet(module_lab, ["hyp1", "peer"]) as subnet:
        yield subnet


@pytest.fixture(scope="module")
def endpoints(subnet):
    return subnet.add_ipoib("hyp1", 2), subnet.add_ipoib("peer", 4)


def run_probe(subnet, receiver, transport, fault):
    return subnet.machine.run(BUILD / "tests/transport_probe", subnet.devices["hyp1"],
                              subnet.devices[receiver], transport, fault).stdout


@pytest.mark.parametrize("receiver", ["peer", "hyp1"])
@pytest.mark.parametrize("transport", ["ud", "multicast", "rc"])
def test_message_is_delivered_between_and_within_adapters(subnet, transport, receiver):
    assert run_probe(subnet, receiver, transport, "none") == DELIVERED


@pytest.mark.parametrize("transport, fault", FAULTS)
def test_wrong_parameter_prevents_delivery(subnet, transport, fault):
    assert run_probe(subnet, "peer", transport, fault) \
        == f"0 receives, 0 bytes, {FAULTS[transport, fault]}\n"


def test_ipoib_and_kernel_cm_transfer_data(endpoints):
    client, server = endpoints
    client.host.run("busybox", "ping", "-c", 1, "-s", 5000, server.address)
    expect_rping(client, server)
    expect_rping(client, server, server.ipv6_address)


def test_adapter_is_removed_while_program_uses_it(subnet, endpoints):
    client, _ = start_rping(*endpoints, options="-v")
    wait_for_text(client, "rdma-ping-0")
    with client.pause():
        subnet.remove_adapter("hyp1")
        assert {qp["ifname"] for qp in subnet.list_resources("qp")} == {subnet.devices["peer"]}
    subnet.programs.close()
    subnet.add_adapter("hyp1")
    expect_rping(subnet.add_ipoib("hyp1", 3), endpoints[1])
