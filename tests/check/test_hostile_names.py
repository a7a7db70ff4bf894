"""A layer's name stays text: on the terminal, in file names and in generated code. For the page, see tests/report."""

import ast

import pytest

import crossckpt
from tests.check.runs import FILES, HOSTILE_NAMES, hostile_run, run_of, saved, with_values
from tools import djl_oracle


def tree_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_names_choose_no_file_and_change_no_number(tmp_path):
    for target in FILES:
        saved(run_of("cnn"), tmp_path / "plain/inner", target)
        result = crossckpt.validate(hostile_run(), saved(hostile_run(), tmp_path / "hostile/inner", target))
        assert result.ok, (target, result.mismatches)
    assert tree_of(tmp_path / "hostile") == tree_of(tmp_path / "plain")


def test_generated_python_has_them_only_as_strings(tmp_path):
    def code_of(run, folder):
        nodes = list(ast.walk(ast.parse(saved(run, folder, "pytorch").with_suffix(".py").read_text())))
        imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
        return imports, called - {"getattr"}

    assert code_of(hostile_run(), tmp_path / "hostile") == code_of(run_of("cnn"), tmp_path / "plain")


def test_the_terminal_gets_no_control_code_and_no_forged_line(cli, tmp_path):
    run = hostile_run()
    a = saved(run, tmp_path / "a", "bundle")
    b = saved(with_values(run, lambda array: array * 2, *run.trainable), tmp_path / "b", "bundle")
    for outcome in (cli("validate", a, b), cli("inspect", a)):
        text = outcome.stdout + outcome.stderr
        assert all(each.isprintable() or each == "\n" for each in text)
        assert all(name in text for name in HOSTILE_NAMES[:6] if name.isprintable())
        assert not any(line.startswith("OK") for line in text.splitlines())


@pytest.mark.java
def test_generated_java_compiles_and_computes_the_same(tmp_path):
    params = saved(hostile_run(), tmp_path, "djl")
    [source] = params.parent.glob("*.java")
    x = {"x": [[[[0.1 * (row - column) for column in range(7)] for row in range(6)]] * 2], "y": [0]}
    [result] = djl_oracle.run([djl_oracle.Job(source, own_config=True).data(x).resume(params).predict()])
    assert crossckpt.validate(run_of("cnn"), expect={"x": x["x"], "output": result.outputs[0]}).ok
