"""A pytest plugin that takes three costs out of Triton's interpreter, none of which touches a value, and one fault."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter

from fapr_fast.ops import trials
from fapr_kernels import common

# It would patch the whole language again on every call of a device function.
for function in (common.load, tl.zeros):
    interpreter._patch_lang(function.fn)
interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
# It would repeat each integer operation in 64 bits, for an assertion that is off.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
# Each op would be tried again for each dtype, and a kernel that failed would be tested as its definition.
trials.failure = functools.wraps(trials.failure.__wrapped__)(lambda *arguments: None)


def labelled_truly(self, lhs, rhs, op, binary_op=interpreter.InterpreterBuilder.binary_op):
    """It gives a comparison its operands' dtype, which from Triton 3.9 on it then refuses as a mask."""
    result = binary_op(self, lhs, rhs, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter.InterpreterBuilder.binary_op = labelled_truly
