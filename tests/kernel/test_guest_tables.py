"""An InfiniBand guest with uverbs finds the kernel's names and indexes in sysfs."""
from pathlib import Path

from support.infiniband import RED_PKEY, Subnet, make_vf

PORT = Path("/sys/class/infiniband/ibsim0/ports/1")
GUID = "0x0002c903aa000001"


def test_gid_and_pkey_have_their_physical_indexes(lab):
    with Subnet(lab, ["hyp1"]) as subnet:
        service = subnet.start_service("hyp1", {"red": make_vf(10, GUID, RED_PKEY)})
        guest = service.get_guest_host("red", subnet.programs)
        output = guest.run("sh", "-c", f"""ibstat -l; cd {PORT}; cat rate
            grep -vx '[0x:]*' gids/* pkeys/*""").stdout.splitlines()
        assert output[:2] == ["ibsim0", (PORT / "rate").read_text().strip()]
        entries = dict(line.split(":", 1) for line in output[2:])
        assert list(entries.values()) == ["fe80:0000:0000:0000:0002:c903:aa00:0001", "0x8020"]
        for name, text in entries.items():
            assert not name.endswith("/0") and (PORT / name).read_text().strip() == text
