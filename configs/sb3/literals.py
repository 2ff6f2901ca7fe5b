"""Reads the Python expressions that RL Zoo passes to `eval`, such as `dict(net_arch=[64])`, without running them."""

import ast
from typing import Any


def read_literal(text: str) -> Any:
    """Returns the plain data that an expression spells, or raises `ValueError` with the part that is not plain data.

    A tuple becomes a list, and a name such as `nn.ReLU` stays text.
    """
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"is not a Python expression: {error.msg}") from None
    except (RecursionError, MemoryError):  # Python's parser raises either for deep nesting.
        raise ValueError("is nested too deeply") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return _mapping([_value(key) for key in keys if key], values)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(each.arg for each in keywords):
            return _mapping([each.arg for each in keywords], [each.value for each in keywords])
        case ast.Name() | ast.Attribute() if _is_dotted_name(node):
            return ast.unparse(node)
    raise ValueError(f"holds {ast.unparse(node)}, and a config evaluates no expression. Write the value")


def _mapping(keys: list[Any], values: list[ast.expr]) -> dict[Any, Any]:
    mapping = {}
    for key, value in zip(keys, values, strict=True):
        if key in mapping:
            raise ValueError(f"has {key} twice. Keep one")
        mapping[key] = _value(value)
    return mapping


def _is_dotted_name(node: ast.expr) -> bool:
    return _is_dotted_name(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
