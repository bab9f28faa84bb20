"""The tutorial's first part, run in the demo's shell."""
import subprocess

import pytest

from support import tutorial
from support.process import BUILD, ROOT, TIMEOUT_SECONDS, get_base_environment


@pytest.mark.not_on_kernel("the demo starts a separate lab")
def test_tutorial_commands_print_documented_output(tmp_path):
    steps = tutorial.parse_steps("In the lab")
    subprocess.run([ROOT / "lab/demo", "--shell"], input=tutorial.make_script(steps, tmp_path),
                   env={**get_base_environment(), "MADTUN_BUILD": str(BUILD)}, text=True,
                   check=True, start_new_session=True, timeout=2 * TIMEOUT_SECONDS)
    tutorial.expect_outputs(steps, tmp_path)
