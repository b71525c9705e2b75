"""A bad value on the GPU ends in a device-side assert. That is fatal, so each case has its own process."""

import subprocess
import sys

import pytest

from tilefuse import check

PROGRAM = """
import sys, torch
from tilefuse import check

name, argument, value = sys.argv[1:]
call = check.sample(name).to("cuda")
call()
torch.cuda.synchronize()
print("good values pass", flush=True)
call.arguments[argument].view(-1)[-1].fill_(int(value))
call()
torch.cuda.synchronize()
"""
BAD_VALUES = {"keep": [-1, 2**32], "temperature": [0]}  # 2**32 is a good index once cut to 32 bits
CASES = [
    (name, argument, value)
    for name in check.SAMPLES
    if "-" not in name  # an op's other variants share its checks
    for argument in check.sample(name).tensors()
    for value in BAD_VALUES.get(argument, [])
]


@pytest.mark.parametrize(("name", "argument", "value"), CASES)
def test_a_bad_value_stops_the_gpu(name, argument, value):
    command = [sys.executable, "-c", PROGRAM, name, argument, str(value)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "good values pass" in process.stdout, process.stderr
    assert process.returncode != 0
    assert "device-side assert" in process.stderr
    assert argument in process.stdout + process.stderr
