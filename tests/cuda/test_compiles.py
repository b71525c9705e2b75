"""What nvcc makes of the kernels. No GPU is needed."""

import re
import shutil
import subprocess

import pytest

from tests.cuda.sources import CSRC

KERNELS = 3  # forward, backward, and the sum of the partial gradients


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA compiler, and nvcc is not on PATH")
def test_each_kernel_compiles_for_each_chip_and_stays_in_registers(tmp_path):
    chips = ["sm_80", "sm_89", "sm_90"]
    source, report = CSRC / "cuda/launch.cu", ""
    for chip in chips:
        command = ["nvcc", "-std=c++17", f"-I{CSRC}", f"-arch={chip}", "-Werror=all-warnings", "-Xptxas=-v"]
        process = subprocess.run([*command, "-cubin", source], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        report += process.stdout + process.stderr
    local_bytes = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report
    )
    assert local_bytes == [("0", "0", "0")] * KERNELS * len(chips), report
