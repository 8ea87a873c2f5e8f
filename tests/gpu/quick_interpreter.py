"""A pytest plugin that takes three costs out of Triton's interpreter, none of which touches a value."""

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
