"""Spares Triton's interpreter the work that it repeats or discards. It computes the same values."""

from triton.language import core
from triton.runtime import interpreter


def speed_up_interpreter():
    # It redoes each integer operation in 64 bits, for an assertion that only `debug` makes.
    options = interpreter.interpreter_builder.options
    object.__setattr__(options, "sanitize_overflow", options.debug)

    _patch_language_once()
    numpy_type, numpy_types = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: (
        numpy_types.get(kind.name) or numpy_types.setdefault(kind.name, numpy_type(kind))
    )
    _reuse_types()


def _patch_language_once():
    """Each call of a subroutine would patch it anew."""
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_patching_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_patching_once


def _reuse_types():
    """Each operation would build and check its result's type and shape anew."""
    make_type, make_tensor = core.block_type.__init__, core.tensor.__init__
    types, shapes = {}, {}

    def init_type(self, element_ty, shape):
        if known := types.get(key := (element_ty.name, *shape)):
            self.__dict__.update(known, element_ty=element_ty)
        else:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))

    def init_tensor(self, handle, type):
        if known := shapes.get(type.name):
            self.__dict__.update(known, handle=handle, type=type, dtype=type.scalar)
        else:
            make_tensor(self, handle, type)
            shapes[type.name] = vars(self) | {"handle": None}

    core.block_type.__init__, core.tensor.__init__ = init_type, init_tensor
