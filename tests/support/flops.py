"""Checks the `OpInfo.kernel_flops` formulas against the `tl.dot` calls that Triton's interpreter runs."""

import math

import pytest

from tests.support.interpreter import INTERPRETED

interpreted_only = pytest.mark.skipif(not INTERPRETED, reason="counts the products of Triton's interpreter")


def assert_flops_as_counted(step):
    """Each launch of `step` multiplies as much as its formula says. Returns the kernels' names."""
    from triton.runtime.interpreter import interpreter_builder

    from benchmarks.counts.flops import kernel_name, matrix_flops
    from tilefuse.kernels.launch import Launch

    create_dot, run, products, names = interpreter_builder.create_dot, Launch.run, [], set()

    def counted_dot(a, b, *rest):
        products.append(2 * math.prod(a.data.shape) * b.data.shape[-1])
        return create_dot(a, b, *rest)

    def checked_run(launch):
        products.clear()
        run(launch)
        names.add(kernel_name(launch))
        assert sum(products) == matrix_flops(launch), kernel_name(launch)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter_builder, "create_dot", counted_dot)
        patches.setattr(Launch, "run", checked_run)
        step()
    assert names, "nothing was launched"
    return names
