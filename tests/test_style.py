"""Some compressed habits that a linter does not know are kept out of the package."""

import ast

import pytest

from tests.helpers import CHECKOUT


def assigns_unrelated_values(node):
    """As in `a, b = x, y`. A swap is fine."""
    if not isinstance(node, ast.Assign) or not all(
        isinstance(side, ast.Tuple) for side in (node.targets[0], node.value)
    ):
        return False
    return sorted(map(ast.unparse, node.targets[0].elts)) != sorted(map(ast.unparse, node.value.elts))


def multiplies_by_a_truth_value(node):
    def is_truth_value(side):
        negated = isinstance(side, ast.UnaryOp) and isinstance(side.op, ast.Not)
        combined = isinstance(side, ast.BoolOp) and not isinstance(side.values[-1], ast.Constant)  # not `x or 0`
        return negated or combined or ast.unparse(side).startswith("isinstance(")

    return (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Mult)
        and any(map(is_truth_value, (node.left, node.right)))
    )


def loops_in_place_of_an_if(node):
    return isinstance(node, ast.For) and isinstance(node.body[0], ast.Raise | ast.Return)


def nests_conditional_expressions(node):
    return isinstance(node, ast.IfExp) and any(isinstance(branch, ast.IfExp) for branch in (node.body, node.orelse))


@pytest.mark.parametrize(
    ("habit", "example"),
    [
        (assigns_unrelated_values, "a, b = x, y"),
        (multiplies_by_a_truth_value, "runs * (biased or not accumulate)"),
        (loops_in_place_of_an_if, "for name in unknown:\n    raise ValueError(name)"),
        (nests_conditional_expressions, "a if x else b if y else c"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_package_is_free_of(habit, example):
    assert any(map(habit, ast.walk(ast.parse(example))))
    found = []
    for path in (CHECKOUT / "gpcalc").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        found += [f"{path.relative_to(CHECKOUT)}:{node.lineno}" for node in nodes if habit(node)]
    assert found == []
