"""An SA with a non-default key, which drops requests according to the rules in hardened_sa.cpp."""
from dataclasses import replace

from .process import BUILD

KEY = 0x1234567890abcdef
KEYS = {"right": KEY, "wrong": 0xbad0bad0bad0bad0, "none": None}


def start_sm(lab, *rules):
    """Starts the hardened SM, replacing any running SM. `lab` must already be started."""
    library = lab.directory / "libhardened-sa.so"
    if not library.exists():
        library.symlink_to((BUILD / "tests/libhardened-sa.so").resolve(strict=True))
    lab.sm_env = {"HARDENED_SA": " ".join(rules),
                  "LD_PRELOAD": f"{library} {lab.get_node('sm').env['LD_PRELOAD']}"}
    (lab.directory / "key.conf").write_text(f"sa_key {KEY:#x}\n")
    if lab.sm:
        lab.stop_sm()
    lab.start_sm("-F", "key.conf")
    return lab


def add_sa_key(request):
    return replace(request, body=request.body[:12] + KEY.to_bytes(8, "big") + request.body[20:])


def make_ports_with_key(daemon, kind):
    """Writes the key file and returns the [port] tables. `kind` is "right", "wrong" or "none"."""
    if KEYS[kind] is None:
        return {"ib": {}}
    (daemon.directory / "key").write_text(f"{KEYS[kind]:#x}\n")
    return {"ib": {"sa_key_file": "key"}}
