"""SFT, DPO and reward models, against stock `transformers`."""

import itertools

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import UserError
from burnish.learner import scorer
from tests.support import outcome, parts, stock, tiny
from tests.support.grading import make_reward, score

SGD = {"optimizer": "sgd", "lr": 1, "max_grad_norm": None, "steps": 1}
PAIRS = [
    {"prompt": f"say {n}", "chosen": f"yes {n % 3}", "rejected": "no" * (1 + n % 2)}
    for n in range(24)
]
ENCODE = tiny.make_tokenizer().encode


def talk(*contents):
    return [
        {"role": role, "content": c}
        for role, c in zip(itertools.cycle(("user", "assistant")), contents)
    ]


@pytest.fixture
def offline(tiny_model, tmp_path):
    folders = itertools.count()

    def call(name, rows, per_step=None, **sections):
        file = parts.write_jsonl(tmp_path / "rows.jsonl", rows)
        usual = {"model": str(tiny_model()), "data": file, "algorithm": name, "train": SGD}
        usual["run"] = {"dir": tmp_path / str(next(folders)), "device": "cpu"}
        usual["rollout"] = {"prompts_per_step": per_step or len(rows)}
        return burnish.train(**usual | sections)

    return call


def logprobs(model, before, said):
    return stock.logprobs(model, ENCODE(before), ENCODE(f"{said}</s>"))


def assert_gradient(run, folder, model, loss):
    taken = stock.weights(folder) - stock.weights(run.model_dir)
    assert stock.distance(taken, stock.gradient(model, loss)) < 1e-4
    assert run.metrics[1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "micro_batch"), [("llama", 1), ("llama", 1000), ("bloom", 1000)]
)
def test_sft_trains_each_assistant_turn_and_nothing_else(offline, tiny_model, family, micro_batch):
    rows = [{"messages": talk("hi", "one", "and?", "two")}, {"messages": talk("hi", "other")}]
    folder = tiny_model(family)
    run = offline("sft", rows, model=str(folder), train=SGD | {"micro_batch_tokens": micro_batch})
    model, first = stock.load(folder), "<s><user>hi</s><assistant>"
    turns = [(first, "one"), (f"{first}one</s><user>and?</s><assistant>", "two"), (first, "other")]
    assert_gradient(run, folder, model, -torch.cat([logprobs(model, *t) for t in turns]).mean())


@pytest.mark.parametrize(
    ("template", "row", "turns"),
    [
        (None, {"question": "1+1?", "answer": "so 2"}, [("1+1?", "so 2")]),
        (
            tiny.TEMPLATE.replace("</s>", "</s>\n"),
            {"prompt": talk("a", "b", "c"), "completion": "d"},
            [("<s><user>a</s>\n<assistant>b</s>\n<user>c</s>\n<assistant>", "d")],
        ),
        (
            tiny.TEMPLATE.replace(
                "m.content", "m.content if loop.last or m.role == 'user' else '.'"
            ),
            {"messages": talk("a", "b", "c", "d")},
            [
                ("<s><user>a</s><assistant>", "b"),
                ("<s><user>a</s><assistant>.</s><user>c</s><assistant>", "d"),
            ],
        ),
        (
            "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
            + tiny.TEMPLATE.replace("</s>", "{{ m.tool_calls }}</s>"),
            {
                "messages": [*talk("a"), talk("", "b")[1] | {"weight": 0}, *talk("c", "d")],
                "tools": [{"name": "f"}],
            },
            [("f<s><user>a</s><assistant>b</s><user>c</s><assistant>", "d")],
        ),
    ],
    ids=["no template", "a completion", "history rewritten", "tools, and a turn of no weight"],
)
def test_what_sft_counts_as_the_response(offline, tmp_path, template, row, turns):
    folder = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template))
    run, model = offline("sft", [row], model=str(folder)), stock.load(folder)
    assert_gradient(run, folder, model, -torch.cat([logprobs(model, *t) for t in turns]).mean())


@pytest.mark.parametrize(("micro_batch", "beta"), [(1, 0.1), (1000, 0.05)])
def test_dpos_second_step_is_the_stock_gradient(offline, tiny_model, micro_batch, beta):
    algorithm, train = (
        {"name": "dpo", "beta": beta},
        SGD | {"micro_batch_tokens": micro_batch, "lr": 0.02},
    )
    first, second = (
        offline("", PAIRS[:4], algorithm=algorithm, train=train | {"steps": n}) for n in (1, 2)
    )
    model, reference = stock.load(first.model_dir), stock.load(tiny_model())

    def gain(row, side):
        given = (f"<s><user>{row['prompt']}</s><assistant>", row[side])
        return (logprobs(model, *given) - logprobs(reference, *given).detach()).sum()

    margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in PAIRS[:4]])
    loss = -logsigmoid(beta * margins).mean()
    taken = (stock.weights(first.model_dir) - stock.weights(second.model_dir)) / 0.02
    assert stock.distance(taken, stock.gradient(model, loss)) < 1e-4
    assert [line["loss"] for line in second.metrics[1:]] == pytest.approx(
        [0.693147, loss.item()], rel=1e-4
    )


def test_a_pair_runs_its_prompt_once_in_either_form(offline, monkeypatch):
    packed, pack = [], scorer.pack
    monkeypatch.setattr(scorer, "pack", lambda *x: packed.append(pack(*x)) or packed[-1])
    monkeypatch.setattr("burnish.training.loop.check_weights", lambda *_: None)  # It packs a probe.
    implicit = {"chosen": talk("say 0", "yes 0"), "rejected": talk("say 0", "no")}
    runs = [
        offline("dpo", [row], train=SGD | {"micro_batch_tokens": 1}) for row in (PAIRS[0], implicit)
    ]
    assert len(packed[-1].tree.tokens) == len(ENCODE("<s><user>say 0</s><assistant>yes 0no"))
    assert torch.equal(*(stock.weights(run.model_dir) for run in runs))


@pytest.mark.parametrize("changes", [{}, {"lora": {"rank": 2}}])
def test_a_reward_model_learns_and_then_serves_as_a_reward(
    offline, train, tiny_model, tmp_path, changes
):
    data = {"train": tmp_path / "rows.jsonl", "val_fraction": 0.25}
    model = {"name": str(tiny_model())} | changes
    run = offline("reward_model", PAIRS, 6, data=data, model=model, train={"steps": 12, "lr": 1e-2})
    assert (run.metrics[0]["val/accuracy"], run.metrics[-1]["val/accuracy"]) == (0, 1)

    with pytest.raises(UserError, match="is a classifier"):
        train(model=run.model_dir)
    reward = make_reward("reward_model", model=str(run.model_dir))
    assert AutoModelForSequenceClassification.from_pretrained(run.model_dir).num_labels == 1
    scored = offline(
        "reward_model",
        PAIRS,
        6,
        data=data | {"val": data["train"]},
        model=model,
        train={"steps": 3, "lr": 1e-2},
    )
    again = make_reward("reward_model", model=str(scored.model_dir))
    margins = [
        score(again, r["chosen"], prompt=r["prompt"])
        - score(again, r["rejected"], prompt=r["prompt"])
        for r in PAIRS
    ]
    assert scored.metrics[-1]["val/margin"] == pytest.approx(sum(margins) / 24, rel=1e-4)
    assert scored.metrics[-1]["val/loss"] == pytest.approx(
        -logsigmoid(torch.tensor(margins)).mean().item(), rel=1e-4
    )
    assert score(reward, "yes 1", prompt="say 99") > score(reward, "no", prompt="say 99")
    assert (
        train(reward={"name": "reward_model", "model": str(run.model_dir)}).metrics[1]["grad_norm"]
        > 0
    )


def test_a_reward_model_does_not_depend_on_the_micro_batch(offline):
    train = SGD | {"steps": 2, "lr": 0.1}
    runs = [
        offline("reward_model", PAIRS[:4], train=train | {"micro_batch_tokens": n})
        for n in (1, 999)
    ]
    assert outcome.metrics(runs[0].dir)[2] == pytest.approx(
        outcome.metrics(runs[1].dir)[2], rel=1e-4
    )


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("name", ["sft", "dpo", "reward_model"])
@pytest.mark.representatives("sft-None", "dpo-2", "reward_model-None")
def test_a_resume_is_bit_identical_and_the_loss_falls(offline, tiny_model, tmp_path, name, rank):
    rows = [row | {"completion": row["chosen"]} for row in PAIRS]
    model = {"name": str(tiny_model()), "lora": {"rank": rank}}

    def run(steps, folder):
        train = {"steps": steps, "lr": 3e-3, "eval_every": 3}
        return offline(
            name, rows, 5, model=model, train=train, run={"dir": tmp_path / folder, "device": "cpu"}
        )

    whole, _, resumed = run(6, "whole"), run(3, "resumed"), run(6, "resumed")
    assert outcome.everything(resumed.dir) == outcome.everything(whole.dir)
    assert whole.metrics[-1]["val/loss"] < whole.metrics[0]["val/loss"]


def test_the_token_limit_covers_prompt_and_response(offline, tmp_path, capsys):
    rows = [{"prompt": "a", "completion": "b" * n} for n in (3, 30)]
    run = offline("sft", rows, 1, data={"train": tmp_path / "rows.jsonl", "max_tokens": 20})
    assert "1 of 2 training prompts are over the limit of 20" in capsys.readouterr().err
    assert run.metrics[1]["tokens/trained"] == 4


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("sft", {"prompt": "a"}, "line 1: there is no response to learn"),
        ("sft", {"prompt": "a", "response": " "}, "line 1: `response` is empty"),
        ("sft", {"prompt": talk("a", "b"), "completion": "c"}, "Keep only the one"),
        (
            "sft",
            {"prompt": [*talk("a"), {"role": "assistant", "tool_calls": [1]}]},
            "has a tool call that names no function",
        ),
        ("dpo", {"prompt": "a", "chosen": "b"}, "needs the columns `chosen` and `rejected`"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no prompt in common"),
        ("dpo", {"chosen": talk("a", "b"), "rejected": talk("c", "b")}, "no prompt in common"),
        (
            "dpo",
            {"chosen": talk("a"), "rejected": talk("a", "b")},
            "should end with the assistant's",
        ),
    ],
)
def test_an_invalid_row_is_rejected(offline, name, row, message):
    with pytest.raises(UserError, match=message):
        offline(name, [row])


def test_the_command_reports_the_held_out_loss(command, tiny_model, tmp_path):
    parts.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    status, out, err = command(
        "train", f"model={tiny_model()}", "data=pairs.jsonl", "algorithm=dpo", "train.steps=1"
    )
    assert (status, "Held-out loss: 0.693 before" in out, "step 1/1  loss 0.693" in err) == (
        0,
        True,
        True,
    )
    assert "pairs in `chosen` and `rejected`" in command("data", "pairs.jsonl", "algorithm=dpo")[1]
