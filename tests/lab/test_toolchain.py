"""Properties of the build that the compiler does not report."""
import os
import shutil
import subprocess

import pytest

from support.process import BUILD, ROOT


@pytest.mark.parametrize("binary", ["bin/madtund", "bin/madtun", "bin/madtun-agent",
                                    "lib/libmadtun-umad.so", "lib/libmadtun-rdmacm.so"])
def test_no_condition_variable_times_out_by_wall_clock(binary):
    """pthread_cond_timedwait uses CLOCK_REALTIME, so a step of that clock changes the timeout."""
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", BUILD / binary],
                                      text=True)
    assert "pthread_cond_timedwait" not in imports
    assert binary != "bin/madtund" or "pthread_cond_clockwait" in imports


def test_each_library_is_one_translation_unit():
    """CMake excludes a source from the unity build, with no warning, if it scans it for modules."""
    assert "/demux/router.cpp" not in (BUILD / "compile_commands.json").read_text()


@pytest.mark.parametrize("gcc_version, cmake_version", [("12.2.0", "4.4.0"), ("16.1.0", "3.25.1")])
def test_run_refuses_old_toolchain_before_installing(tmp_path, gcc_version, cmake_version):
    """The copy of ./run has no scripts/, so an attempt to install would print another error."""
    for name, output in {"c++": gcc_version, "cmake": f"cmake version {cmake_version}"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    result = subprocess.run([shutil.copy(ROOT / "run", tmp_path), "demo"], capture_output=True,
                            text=True, env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == ("run: GCC 16 and CMake 4.4 are required, "
                             f"but found GCC {gcc_version} and CMake {cmake_version}\n")
