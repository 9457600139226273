"""Plants one-line changes in a library's functions, as a later release of it might.

The changed code keeps its file's name, so the guard takes it for stock.
"""

import ast
import contextlib
import copy
import functools
import gc
import re
import sys
from pathlib import Path
from types import CodeType, FunctionType
from unittest import mock

from unweight.torch.guard import probe


def lines_run_by(action, is_wanted):
    """For each wanted function that `action` calls, the numbers of the lines that it runs."""
    lines = {}

    def trace(frame, event, argument):
        if event == "call":
            return trace if is_wanted(frame.f_code) else None
        lines.setdefault(frame.f_code, set()).add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    functions = (f for f in gc.get_referrers(*lines) if type(f) is FunctionType)
    found = {f: lines[f.__code__] for f in functions if not f.__closure__}
    return dict(sorted(found.items(), key=lambda item: item[0].__qualname__))


@functools.cache
def _definitions(file):
    nodes = ast.walk(ast.parse(Path(file).read_text("utf-8")))
    return {
        min(each.lineno for each in (node, *node.decorator_list)): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }


def _definition(function):
    return _definitions(function.__code__.co_filename)[function.__code__.co_firstlineno]


def _changes(statement):
    """Other forms of a statement: a result 7% larger, a sign flipped, or nothing done."""
    line = ast.unparse(statement)
    if isinstance(statement, ast.Return) and statement.value:
        parts = [*map(ast.unparse, getattr(statement.value, "elts", [statement.value]))]
        for index, part in enumerate(parts):
            yield "return " + ", ".join([*parts[:index], f"({part}) * 1.07", *parts[index + 1 :]])
    else:
        stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", 0), ast.Store))
        for name in dict.fromkeys(node.id for node in stored if isinstance(node, ast.Name)):
            yield f"{line}; {name} = {name} * 1.07"
        yield "pass"
    if " + " in re.sub(r"\[.*\]", "", line):  # In a slice it can leave no heads, and crash torch.
        yield line.replace(" + ", " - ", 1)


def mutants(function, lines):
    """Each (old statement, new statement) for the simple statements on these lines."""
    for node in ast.walk(_definition(function)):
        is_simple = isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr)
        if is_simple and lines & set(range(node.lineno, node.end_lineno + 1)):
            yield from ((node, new) for new in _changes(node))


def statement_of(function, start):
    """The last simple statement of `function` that begins so."""
    nodes = (n for n in ast.walk(_definition(function)) if isinstance(n, ast.Assign | ast.Return))
    return max((n for n in nodes if ast.unparse(n).startswith(start)), key=lambda n: n.lineno)


@contextlib.contextmanager
def planted(function, old, new):
    """While it lasts, `function` has the source `new` in place of its statement `old`."""

    class Planter(ast.NodeTransformer):
        def visit(self, node):
            if type(node) is type(old) and node.lineno == old.lineno:
                return ast.parse(new).body
            return self.generic_visit(node)

    definition, stock = Planter().visit(copy.deepcopy(_definition(function))), function.__code__
    source = compile(ast.unparse(definition), stock.co_filename, "exec")
    code = next(
        c for c in source.co_consts if isinstance(c, CodeType) and c.co_name == stock.co_name
    )
    function.__code__ = code.replace(co_qualname=stock.co_qualname)
    probe.warn_once.cache_clear()
    try:
        with mock.patch.object(probe, "_by_kind", {}):  # A new release means a new process.
            yield
    finally:
        function.__code__ = stock
