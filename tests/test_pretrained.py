"""A real model from the hub."""

from pathlib import Path

import pytest

import burnish
from benchmarks.workloads import MODEL, hash_reward
from tests.support import stock

pytestmark = pytest.mark.hub


def test_one_sgd_step_is_the_stock_gradient(tmp_path):
    run = burnish.train(
        model=MODEL,
        data={"train": "builtin:arithmetic-train", "val_fraction": 0},
        reward=hash_reward,
        rollout={
            "prompts_per_step": 2,
            "samples_per_prompt": 3,
            "max_new_tokens": 16,
            "temperature": 0.8,
        },
        train={"steps": 1, "optimizer": "sgd", "lr": 1, "max_grad_norm": None},
        run={"dir": tmp_path, "device": "cpu"},
    )
    model = stock.load(MODEL)
    expected = stock.gradient(
        model, stock.grpo_loss(model, stock.rollouts(run.dir, 1), temperature=0.8)
    )
    taken = stock.flat(model.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, expected) < 1e-4
    assert run.metrics[1]["grad_norm"] == pytest.approx(expected.double().norm().item(), rel=1e-4)
    assert run.metrics[1]["mismatch/prob_error"] < 1.001


def test_the_notebook(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(Path(__file__).parents[1] / "examples/custom_reward.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "image/png" in notebook.cells[-2].outputs[0].data
    first, *_, last = burnish.Run(tmp_path / "runs/notebook").metrics
    assert last["val/reward"] - first["val/reward"] >= 0.15


def test_the_game_is_learnt(tmp_path):
    run = burnish.train("guess", train={"steps": 8, "eval_every": 0}, run={"dir": tmp_path})
    assert run.metrics[-1]["val/reward"] - run.metrics[0]["val/reward"] >= 0.25
    assert run.metrics[-1]["val/turns"] > 2
    assert all(metrics["mismatch/prob_error"] < 1.001 for metrics in run.metrics[1:])
