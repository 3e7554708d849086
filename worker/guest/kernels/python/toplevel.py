"""Cells with a top-level `return`.

Such a cell becomes the body of a function whose names are all global. Raising an exception in place of the `return`
would be simpler, but `except` and `with` blocks would see it.
"""

from __future__ import annotations
import __future__

import ast
from types import CodeType

GENERATOR_FLAGS = 0x20 | 0x200


class _ForFunctionBody(ast.NodeTransformer):
    """Rewrites the statements that only a module may hold."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)):
            return node
        if isinstance(node, ast.AnnAssign):
            node.simple = 0
        elif isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*"):
            call = ast.parse(f"exec({ast.unparse(node)!r}, globals())").body[0]
            for part in ast.walk(call):
                ast.copy_location(part, node)
            return call
        return self.generic_visit(node)


def _compile(header: str, body: list[ast.stmt], filename: str, flags: int) -> CodeType:
    module = ast.parse(header + " cell(): pass")
    function = module.body[0]
    assert isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef))
    function.name, function.body = "<module>", body
    code = compile(module, filename, "exec", flags, dont_inherit=True)
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def future_flags(body: list[ast.stmt]) -> int:
    imports = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    names = {alias.name for node in imports for alias in node.names} & {*__future__.all_feature_names}
    return sum(getattr(__future__, name).compiler_flag for name in names)


def compile_returning(body: list[ast.stmt], result: ast.expr | None, filename: str, flags: int) -> CodeType:
    """Code for eval(), which gives what the cell returns, or a coroutine if the cell awaits."""
    body = [statement for node in body if isinstance(statement := _ForFunctionBody().visit(node), ast.stmt)]
    if result:
        body.append(ast.copy_location(ast.Return(result), result))
    # Compile a draft to find the local names. It is `async def`, which accepts the body whether or not it awaits.
    draft = _compile("async def", body, filename, flags)
    if draft.co_flags & GENERATOR_FLAGS:
        raise SyntaxError("'yield' outside function")
    names = [name for name in {*draft.co_varnames, *draft.co_cellvars} if name.isidentifier()]
    if names:
        body.insert(0, ast.fix_missing_locations(ast.Global(names)))
    try:
        return _compile("def", body, filename, flags)
    except SyntaxError:
        return _compile("async def", body, filename, flags)
