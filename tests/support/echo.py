"""madtund on an in-process wire that responds to every MAD, for soak tests and benchmarks."""
import re
import signal
from pathlib import Path

from .daemon import Daemon
from .process import BUILD, get_base_environment

CLIENT = BUILD / "tests/mad_client"


class EchoDaemon(Daemon):
    program = BUILD / "tests/echo_daemon"

    def __init__(self, directory):
        super().__init__(directory, get_base_environment())

    def get_live_heap_bytes(self):
        """Returns the number of bytes that the service has allocated and not freed."""
        def get_readings():
            return re.findall(r"live heap: (\d+)\n", self.log)
        reading_count = len(get_readings())
        self.process.send_signal(signal.SIGUSR1)
        return int(self.process.wait_for(lambda: get_readings()[reading_count:],
                                         "the heap size in the log")[0])


def make_numbered_vfs(count, first=0):
    """Uses a low max_connections, so that the table's peak size does not depend on timing."""
    return {f"vf{index}": {"guid": f"{0xaa0000 + index:#x}", "pkeys": [0x8001 + index % 127],
                           "classes": ["0x32", "cm"], "rate": "unlimited", "max_connections": 64}
            for index in range(first, first + count)}


def get_resident_kib(pid, peak=False):
    field = "VmHWM" if peak else "VmRSS"
    return int(re.search(field + r":\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
