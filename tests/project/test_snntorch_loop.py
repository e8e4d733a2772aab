import re

import pytest

import snntorch_loop
from compiled_models import slow


@slow
def test_it_prints_its_time_with_and_without_the_line(fast_auto, capsys, monkeypatch):
    monkeypatch.setattr(snntorch_loop, "STEPS", 4)
    assert snntorch_loop.main(["--epochs", "1"]) >= 0.2
    printed = capsys.readouterr().out
    assert re.search(
        r"as written: +[\d.]+ ms\n +with snncore.compile\(model\): +[\d.]+ ms", printed
    )


@slow
def test_reaches_85_percent(fast_auto):
    assert snntorch_loop.main([]) >= 0.85


def test_it_refuses_to_train_for_no_epoch(capsys):
    with pytest.raises(SystemExit):
        snntorch_loop.main(["--epochs", "0"])
    assert "--epochs must be at least 1" in capsys.readouterr().err
