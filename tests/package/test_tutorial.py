"""The tutorial's second part, run with the installed package."""
from support import tutorial
from support.infiniband import Subnet
from support.package import install_package
from support.process import BUILD
from support.rdma import expect_success

HEADING = "On a real host"


def test_tutorial_commands_print_documented_output(lab, service, tmp_path):
    steps = tutorial.parse_steps(HEADING)
    with Subnet(lab, ["hyp1", "peer"]) as subnet:
        server = subnet.add_ipoib("peer", 4).start_server(tutorial.read_blocks(HEADING, "sh")[-1])
        install_package(service.host, *BUILD.glob("madtun_*.deb"))
        service.host.run("bash", "-c", tutorial.make_script(steps, tmp_path))
        tutorial.expect_outputs(steps, tmp_path)
        expect_success(server)
