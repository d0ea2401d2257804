"""Each example follows eager's loss curve, and keeps no logits."""

from importlib import import_module

import pytest

from examples import tiny_model

HEADS = {"dpo": 2, "grpo": 1, "distillation": 1, "stored_top_k": 1, "recommender": 1, "contrastive": 2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "heads"), HEADS.items())
def test_example(device, name, heads, monkeypatch, capsys):
    monkeypatch.setattr(tiny_model, "DEVICE", device)
    main = import_module(f"examples.{name}").main
    eager, fused = main(fused=False), main()
    assert fused == pytest.approx(eager, rel=1e-5, abs=1e-6) and eager[-1] < eager[0] - 0.01
    rows = [line.split() for line in capsys.readouterr().out.partition("--\n")[2].split("\n\n")[0].splitlines()]
    assert sum(int(row[2]) for row in rows) == heads
    assert all(row[3] == "linear," and row[-1] == ("Triton" if device == "cuda" else "torch") for row in rows)
