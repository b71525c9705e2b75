"""A pytest plugin that spares Triton's interpreter work with no effect: `-p tests.kernels.quick_interpreter`.

A kernel's own arithmetic, loads and stores run as they do without it.
"""

import dataclasses
import functools
import gc

import pytest

from tests.support.interpreter import INTERPRETED


def pytest_configure(config):
    if not INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    patches, builder = pytest.MonkeyPatch(), interpreter.interpreter_builder
    config.add_cleanup(patches.undo)
    # It repeats each integer operation in 64 bits, for an assert that it then drops.
    patches.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch_the_language_once_a_launch(patches, tl, interpreter)
    describe_each_type_once(patches, tl, interpreter)
    gc.set_threshold(50_000)


def patch_the_language_once_a_launch(patches, tl, interpreter):
    """And not again at each call of one jit function from another."""
    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}  # of the launch under way

    @functools.cache
    def languages_of(function):
        return frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)

    def patch_once(function):
        if (languages := languages_of(function)) not in scopes:
            scopes[languages] = patch_language(function)
        return scopes[languages]

    def run_unpatched_grid(*arguments, **keywords):
        scopes.clear()
        return run_grid(*arguments, **keywords)

    patches.setattr(interpreter, "_patch_lang", patch_once)
    patches.setattr(interpreter.GridExecutor, "__call__", run_unpatched_grid)


def describe_each_type_once(patches, tl, interpreter):
    """Every operation builds and validates several types and shapes, which depend on a type's name alone."""
    new_type, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_dtypes = {}, {}, {}

    def remembered_type(self, element, shape):
        key = (element.name, *map(int, getattr(shape, "values", shape)))
        if key not in types:
            new_type(self, element, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def remembered_tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def remembered_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = numpy_dtype(type)
        return numpy_dtypes[type.name]

    patches.setattr(tl.block_type, "__init__", remembered_type)
    patches.setattr(tl.tensor, "__init__", remembered_tensor)
    patches.setattr(interpreter, "_get_np_dtype", remembered_dtype)
