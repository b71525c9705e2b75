"""The command-line options of test_ops.py."""

from tilefuse.bench.runner import checked_device


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="benchmark one small case of each op")
    parser.addoption("--device", default="cpu", type=checked_device, help="cpu, cuda or cuda:N")
