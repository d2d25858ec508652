"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import dataclasses


def hasten():
    from triton.runtime import interpreter

    # It would compute every integer operation again in 64 bits, for an assertion that only debug builds make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # A launch has patched `triton.language`, and each device function would patch it again. Triton's own need to.
    original = interpreter.InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn.__module__.startswith("triton"):
            return original(function, *args, **kwargs)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
