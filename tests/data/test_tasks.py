"""The prompt length filter, and the order in which tasks are sampled."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish import UserError
from burnish.config.schema import DataConfig
from burnish.data import lengths
from burnish.data.lengths import PromptLengthFilter, TokenLimit
from burnish.data.task_sampler import TaskSampler, epoch_order, interleave
from burnish.launch.prepare_tasks import make_encoder
from tests.support import parts, stock
from tests.support.tasks import splits

WRAPPING = len(["<s>", "<user>", "</s>", "<assistant>"])


def make_source(tmp_path, texts):
    file = parts.write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in texts])
    return splits(file, val_fraction=0).train[0]


def make_filter(tokens, **settings):
    chat = parts.make_chat()
    encoder = make_encoder(chat, chat.encode)
    return PromptLengthFilter(encoder, TokenLimit(tokens, "`the.key`"), DataConfig(**settings))


def test_overlong_prompts_are_dropped_and_counted_or_refused(tmp_path, caplog):
    texts = ["a" * (tokens - WRAPPING) for tokens in (15, 16, 17)]
    source = make_source(tmp_path, texts)
    kept, longest = make_filter(16).filter_source(source, "training")
    assert ([task.prompt for task in kept], longest) == (texts[:2], 16)
    assert "1 of 3 training prompts are over the limit of 16 tokens (`the.key`)" in caplog.text
    with pytest.raises(UserError, match="a.jsonl, line 3 with 17"):
        make_filter(16, overlong="error").filter_source(source, "training")
    with pytest.raises(UserError, match="That leaves none"):
        make_filter(14).filter_source(source, "training")
    assert not make_filter(14).filter_source(source, "held-out", optional=True).source


@pytest.mark.parametrize(("part", "kept"), [("start", "efgh"), ("middle", "abgh"), ("end", "abcd")])
def test_a_truncated_prompt_keeps_its_template(tmp_path, part, kept):
    length_filter = make_filter(4 + WRAPPING, overlong="cut", cut_from=part)
    source = length_filter.filter_source(
        make_source(tmp_path, ["abcdefgh", "xyz"]), "training"
    ).source
    asked = TaskSampler([source], length_filter, None).batch_at(1, 2).tasks
    texts = [parts.make_chat().decode(question.prompt_ids, special=True) for question in asked]
    assert texts == [f"<s><user>{text}</s><assistant>" for text in (kept, "xyz")]


def test_a_large_source_is_sampled_and_its_overlong_prompts_are_replaced(
    train, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(lengths, "MAX_TOKENIZED_TASKS", 10)
    monkeypatch.setattr(lengths, "_SAMPLE_SIZE", 10)
    make_source(tmp_path, [f"{n}" + "a" * 30 * (n % 2) for n in range(100)])
    settings = {"data.max_prompt_tokens": 16, "data.shuffle": False, "data.val_fraction": 0}
    run = train(settings, data=tmp_path / "a.jsonl")
    assert "of a sample of 10 training prompts are over the limit" in capsys.readouterr().err
    asked = [row["prompt"] for row in stock.rollouts(run.dir, 1)[::4]]
    assert (asked[0], int(asked[1]) % 2, asked[2]) == ("0", 0, "2")
    assert run.metrics[1]["data/skipped"] >= 1
    with pytest.raises(UserError, match="50 of 100 training prompts"):
        train(
            settings | {"data.overlong": "error", "run.dir": tmp_path / "b"},
            data=tmp_path / "a.jsonl",
        )


def test_each_epoch_has_each_task_once_in_a_new_order():
    def asked(seed):
        return [index for epoch in range(3) for index in epoch_order(10, seed, epoch, 0)]

    passes = [asked(0)[start : start + 10] for start in (0, 10, 20)]
    assert passes == [list(np.random.default_rng([0, n]).permutation(10)) for n in range(3)]
    assert asked(1) != asked(0)
    assert asked(None) == list(range(10)) * 3


@given(
    st.lists(st.sampled_from([0.01, 0.3, 1, 2.5, 40]), min_size=1, max_size=5), st.integers(0, 300)
)
def test_sources_are_interleaved_by_weight_wherever_a_run_resumes(weights, start):
    turns = interleave(weights, 0, start + 7)
    assert interleave(weights, start, 7) == turns[start:]
    counts = Counter(source for source, _ in turns)
    for source, weight in enumerate(weights):
        assert [turn for owner, turn in turns if owner == source] == list(range(counts[source]))
        assert abs(counts[source] - len(turns) * weight / sum(weights)) <= len(weights) / 2
