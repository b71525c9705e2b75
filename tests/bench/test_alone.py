from tests.support.process import output_of

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["lightly", "matplotlib", "PIL", "rich", "timm", "typer"]))
from tilefuse import bench
results = bench.run_cases(only=["nt_xent"], quick=True, compiled=False, seconds=1e-3)
print(bench.markdown(bench.report(results)))
"""


def test_the_benchmark_needs_only_torch():
    output = output_of(WITHOUT_EXTRAS)
    assert "| eager |" in output
    assert "lightly has no time in nt_xent B=512 D=128: lightly is not installed." in output
