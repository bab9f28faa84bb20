"""Support for builds with sanitizers. Has no effect on other builds."""
import os
import re
import subprocess
from functools import cache
from pathlib import Path

from .process import BUILD

# A TSan build tree. Only madtun's services run from it, so that OpenSM's races are not reported.
TSAN_BUILD = os.environ.get("MADTUN_TSAN_BUILD")


@cache
def find_asan_runtime():
    """Returns the SONAME of the ASan runtime, or None if the build does not use ASan."""
    library = BUILD / "lib/libmadtun-umad.so"
    ldd_output = subprocess.run(["ldd", library], capture_output=True, text=True).stdout
    return next(iter(re.findall(r"libasan\.so\.\d+", ldd_output)), None)


def expect_no_report(stderr):
    """Fails on a sanitizer report, even if the test kills the process or expects it to fail."""
    assert not re.search(r"(ERROR|WARNING): \w+Sanitizer|: runtime error: ", stderr), stderr


def prepare_command(command, env):
    """Returns the argument list and the environment, adjusted for the build's sanitizer."""
    program, *arguments = map(str, command)
    preload = env.get("LD_PRELOAD", "")
    if TSAN_BUILD and program == "madtund":
        program = str(Path(TSAN_BUILD, "bin/madtund"))
        env = {**env, "LD_PRELOAD": str(Path(TSAN_BUILD, "lib/libmadtun-sim.so"))}
    elif find_asan_runtime():
        # An uninstrumented program must load the runtime before libc. The runtime need not be the
        # first library, and cannot be under `madtun exec`. Leak detection is enabled only for the
        # service.
        env = {**env, "ASAN_OPTIONS":
               f"verify_asan_link_order=0:detect_leaks={int(program == 'madtund')}"}
        if "libmadtun" in preload or program == "madtun":
            env["LD_PRELOAD"] = f"{find_asan_runtime()} {preload}"
    return [program, *arguments], env
