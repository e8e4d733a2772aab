import ast
import json

import pytest

from snncore import cli


@pytest.mark.parametrize(
    "backend", [["triton"], ["cupy"], ["numba"], ["numba", "--device", "cuda"]], ids=" ".join
)
def test_dump_of_every_built_in(tmp_path, backend):
    assert cli.main(["dump", *backend, "--output", str(tmp_path)]) == 0
    files = {path.stem: path for path in tmp_path.iterdir()}
    assert len(files) == 20
    for title in ("forward", "backward"):
        path = files[f"AdaptiveLIF_float32_{title}"]
        if path.suffix == ".py":
            assert ast.parse(path.read_text()).body[-1].name == title
        else:
            assert f" {title}(" in path.read_text()


def test_dump_follows_dtype_shape_and_options(capsys):
    def dump(*arguments):
        cli.main(["dump", "triton", "LIF", *arguments])
        return capsys.readouterr().out

    plain = dump()
    assert "tl.bfloat16" in dump("--dtype", "bfloat16")
    assert "for chunk" in dump("--shape", "100", "8")
    assert "for chunk" not in plain
    assert "float8e5" in dump("--precision", "storage=float8_e5m2")
    assert "ex2" in plain
    assert "ex2" not in dump("--set", "surrogate=ATan")
    assert dump("--set", "v_reset=None") != plain


@pytest.mark.parametrize(
    ("backend", "shape", "expected"),
    [
        ("triton", "9 4 256", "mma.sync"),
        ("cupy", "9 4 256", "st.async"),
        ("numba", "9 4 256", "multiply_panel"),
        ("numba", "9 4 600", "LIF_recurrent_float32_backward_step"),
    ],
)
def test_dump_of_a_recurrent_layer(capsys, backend, shape, expected):
    assert cli.main(["dump", backend, "LIF", "--recurrent", "--shape", *shape.split()]) == 0
    assert expected in capsys.readouterr().out


def test_bench_of_a_recurrent_layer_names_each_path(capsys):
    command = "bench --recurrent --shape 3 4 8 --device cpu --backend numba,reference --json"
    assert cli.main(command.split()) == 0
    paths = {row["name"]: row.get("path") for row in json.loads(capsys.readouterr().out)["results"]}
    assert paths == {"torch.relu": None, "numba": "persistent", "reference": "loop"}


def test_dump_of_a_user_neuron(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text("import snncore\nlayer = snncore.Neuron(lambda x: x.tanh())")
    monkeypatch.syspath_prepend(tmp_path)
    cli.main(["dump", "cupy", "mine:layer"])
    assert "tanh(x[j])" in capsys.readouterr().out


def test_check_in_several_processes(capsys):
    assert (
        cli.main(["check", "reference", "--device", "cpu", "--match", "ATan", "--jobs", "2"]) == 0
    )
    assert "reference on cpu: 2 passed, 0 failed, 0 declined" in capsys.readouterr().out


def test_check_fails_when_nothing_ran(capsys):
    assert cli.main(["check", "cupy", "--device", "cpu", "--match", "ATan"]) == 1
    assert "0 passed, 0 failed, 2 declined" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dump tritn", "installed backends are"),
        ("dump reference", "generates no source"),
        ("dump triton Lif", "IF, LIF"),
        ("dump triton absent:layer", "cannot import"),
        ("dump triton LIF --set tau", "NAME=VALUE"),
        ("dump triton LIF --set tau=0.5", "at least 1"),
        ("dump triton --set tau=3", "no argument 'tau'"),
        ("dump triton --shape 0 4", "at least 1"),
        ("dump cupy --device cpu", "runs on ['cuda']"),
        ("dump cupy LIF --precision storage=float16", "lacks what the Precision asks for: float16"),
        ("bench --shape 99999999999 99999999999", "more elements"),
        ("dump triton --recurrent --shape 4 8", "T, batch and H"),
        ("bench --recurrent --shape 4 8 99999", "8192 at most"),
        ("bench --recurrent --precision storage=float16", "cannot honour"),
        ("bench Lif", "IF, LIF"),
        ("bench --backend tritn", "installed backends are"),
        ("bench --device gpu", "no torch device"),
        ("bench --precision storage=half", "ROLE=FORMAT"),
        ("bench --precision spikes=bool", "Add --inference"),
        ("check tritn", "installed backends are"),
        ("check reference --match nothing", "no case"),
        ("check reference --device gpu", "no torch device"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
