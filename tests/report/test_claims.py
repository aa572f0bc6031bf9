"""What the page says about a run is true. These tests use a real browser."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import burnish
from burnish.runs.tables import read_table, write_groups
from tests.support import parts, runs
from tests.support.browser import texts

pytestmark = pytest.mark.browser


def test_a_run_says_how_it_ended(train, copy_run, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "k3Jx9Qw7Lm2Zp8Rt5Vb1")
    live = []

    def crash():
        live.extend(texts(visit(tmp_path / "crashed"), ".status"))
        raise ValueError(f"the judge refused {secret}")

    def interrupt():
        raise KeyboardInterrupt

    for name, settings in {
        "crashed": {"callbacks": crash},
        "diverged": {"train.lr": 1e30},
        "interrupted": {"callbacks": interrupt},
    }.items():
        with pytest.raises((burnish.BurnishError, KeyboardInterrupt)):
            train(settings | {"run.dir": tmp_path / name, "train.steps": 1})
    copy_run("finished")
    names = ["crashed", "diverged", "interrupted", "finished"]
    page = visit(*(tmp_path / name for name in names))
    assert (live, texts(page, ".status")) == (["running"], names)
    causes = ["the judge refused", "diverged: after step 1", "Ctrl-C"]
    for cause, ending in zip(causes, texts(page, ".ending"), strict=True):
        assert cause in ending
    assert secret not in (tmp_path / "crashed/run_status.json").read_text()


def test_early_and_late_responses_are_to_the_same_task(train, visit, tmp_path):
    """Every task of `guess` has the same prompt. Only its seed differs."""
    seeds = parts.write_jsonl(tmp_path / "seeds.jsonl", [{"seed": n} for n in range(5)])
    settings = {"env": "guess", "data": seeds, "reward": [], "rollout.prompts_per_step": 2}
    settings["data.val"] = parts.write_jsonl(tmp_path / "val.jsonl", [{"seed": 7}, {"seed": 8}])
    run = train(settings | {"train.steps": 4, "rollout.max_new_tokens": 3})
    # Mark each evaluation's response with its task, since the tiny model scores 0 on all.
    for table in (run.dir / "evals").iterdir():
        runs.rewrite(table, lambda row: {"reward": 1.0 + row["group"]})
    groups = [row for row in run.rollouts().to_pylist() if row["task"]]
    seed_of = [json.loads(row["task"])["columns"]["seed"] for row in groups]
    page = visit(run.dir)
    page.click("text=Early and late")
    for entry, seed in zip(page.locator("#groups button").all(), seed_of, strict=True):
        entry.click()
        steps = [row["step"] for row, x in zip(groups, seed_of, strict=True) if x == seed]
        offered = [int(x[5]) for x in texts(page, "#group select >> nth=0 >> option")]
        assert offered == (steps if len(set(steps)) > 1 else [])
        assert f"seed: {seed}" in page.text_content("#group .prompt")
    assert 1 < len(set(seed_of)) < len(seed_of)
    assert texts(page, ".question")[0].startswith("Guess my number")

    page.select_option("#kind", "evals")
    evaluated = run.evaluations().to_pylist()
    for number, seed in enumerate((7, 8)):
        page.click(f"#groups button >> nth={number}")
        assert f"seed: {seed}" in page.text_content("#group .prompt")
        assert [x[:6] for x in texts(page, "#group select >> nth=0 >> option")] == [
            "Step 0",
            "Step 4",
        ]
        rows = [row for row in evaluated if row["group"] == number]
        assert texts(page, "#group b") == [f"reward {row['reward']:g}" for row in rows]


def test_the_worst_response_has_the_lowest_reward(copy_run, visit):
    rewards = [None] * 10 + [(7 * n) % 20 - 5 for n in range(20)]
    group = parts.make_group([parts.make_trajectory()] * 30, rewards)
    write_groups((folder := copy_run()) / "rollouts/step-000001.parquet", [group])
    page = visit(folder)
    assert "20 of the group's 30 responses" in page.text_content("#group")
    assert texts(page, "#group b")[15:17] == ["reward -5", "not graded"]
    page.click("text=Best and worst")
    assert texts(page, "#group b") == ["reward 14", "reward -5"]


def test_close_rewards_are_shown_with_enough_digits(copy_run, visit):
    group = parts.make_group([parts.make_trajectory()] * 2, [1000.0001, 1000.0002])
    write_groups((folder := copy_run()) / "rollouts/step-000001.parquet", [group])
    assert texts(visit(folder), "#group b") == ["reward 1000.0002", "reward 1000.0001"]


def test_a_change_of_the_reward_during_a_run_is_shown(train, visit, tmp_path):
    for steps, value in ((1, 0), (2, 5)):
        (tmp_path / "reward.py").write_text(f"def score(): return {value}")
        run = train({"train.steps": steps}, reward="reward.py:score")
    page = visit(run.dir)
    assert page.text_content(".code-changes").startswith("reward.py:score changed after step 1.")
    assert page.text_content(".verdict").startswith("There are too few rewards")


def test_hovering_shows_only_recorded_values(copy_run, visit):
    long, short = copy_run(), copy_run("short")
    lines = (long / "metrics.jsonl").read_text().splitlines(keepends=True)
    (short / "metrics.jsonl").write_text("".join(lines[:3]))
    scores = [json.loads(line).get("val/reward") for line in lines]
    page = visit(long, short)

    def hover(step):
        plot = page.locator('[data-metric="val/reward"] .u-over')
        plot.hover(position={"x": (plot.bounding_box()["width"] - 2) * step / 4 + 1, "y": 30})
        return texts(page, '[data-metric="val/reward"] .u-value')

    assert hover(1) == ["1", "none", "none"]
    assert hover(2) == ["2", f"{scores[2]:.4g}", f"{scores[2]:.4g}"]
    assert hover(4) == ["4", f"{scores[4]:.4g}", "none"]


def test_other_reward_code_and_other_data_are_differences(train, visit, tasks_file, tmp_path):
    def train_with(name, body):
        (tmp_path / "reward.py").write_text(f"def score(response):\n    return {body}\n")
        return train({"run.dir": tmp_path / name, "train.steps": 0}, reward="reward.py:score").dir

    first, twin = train_with("first", "len(response)"), train_with("twin", "len(response)")
    claim = visit(first, twin).text_content("#settings p")
    assert "the same settings, data" in claim
    assert "that your code reads when it is called are not compared" in claim
    other_code = train_with("code", "-len(response)")
    tasks_file.write_text(tasks_file.read_text().replace("what", "how much"))
    page = visit(first, other_code, train_with("data", "len(response)"))
    assert texts(page, "table.settings >> nth=0 >> td") == [
        *("contents of data.train", "version 1", "version 1", "version 2"),
        *("code of reward.py:score", "version 1", "version 2", "version 1"),
    ]


def test_sft_with_a_rising_held_out_loss_is_overfitting(visit, tiny_model, tmp_path):
    run = burnish.train(
        model=str(tiny_model()),
        algorithm="sft",
        data={
            "train": [{"prompt": f"say {n}", "response": "aaaa"} for n in range(2)],
            "val": [{"prompt": "say it", "response": "the quick brown fox"}],
        },
        rollout={"prompts_per_step": 2},
        train={"steps": 6, "lr": 0.03},
        run={"dir": tmp_path / "sft", "device": "cpu"},
    )
    page = visit(run.dir)
    assert page.text_content(".verdict").startswith("It is overfitting: the held-out loss went")
    assert "The model is overfitting since step 6" in texts(page, ".finding h3")


def test_the_list_shows_each_question(copy_run, visit):
    """The questions are surrounded by a system prompt, examples and instructions."""
    before, after = "Q: What is 1+1? A: It is 2.\n" * 9, " Think step by step." * 12

    def templated(row):
        question = f"{before}Is {row['group']} prime?{after}"
        messages = [{"role": "system", "content": after}, {"role": "user", "content": question}]
        return {"prompt": json.dumps(messages)}

    runs.rewrite((folder := copy_run()) / "rollouts/step-000001.parquet", templated)
    shutil.rmtree(folder / "evals")
    for step in (2, 3, 4):
        (folder / f"rollouts/step-00000{step}.parquet").unlink()
    assert texts(visit(folder), ".question") == [f"Is {n} prime?" for n in range(3)]


def test_a_search_highlights_prompts_answers_and_responses(copy_run, visit):
    table = (folder := copy_run()) / "rollouts/step-000001.parquet"
    long_prompt = "line\n" * 60 + "find the Needle."
    runs.rewrite(table, lambda _: {"prompt": long_prompt, "answer": "needles"})
    runs.rewrite(table, lambda row: {"response": "a needle"} if row["sample"] == 0 else {})
    page = visit(folder)
    page.fill("#search", "needle")
    assert texts(page, "#group mark") == ["Needle", "needle", "needle"]
    assert texts(page, "#groups mark") == ["Needle"] * 3
    prompt, mark = (page.locator(x).first.bounding_box() for x in (".prompt", ".prompt mark"))
    assert prompt["y"] < mark["y"] < prompt["y"] + prompt["height"]

    rows = read_table(folder / "rollouts/step-000002.parquet")
    across_tokens = max((word for row in rows for word in row["response"].split()), key=len)[:6]
    page.fill("#search", across_tokens)
    assert "".join(texts(page, "#group .text mark")) == across_tokens


def test_switching_runs_keeps_the_place(copy_run, visit):
    first, second, short = (copy_run(name) for name in ("first", "second", "short"))
    (short / "rollouts/step-000002.parquet").unlink()
    # The second run has the same tasks in the opposite order.
    runs.rewrite(
        table := second / "rollouts/step-000002.parquet", lambda x: {"group": 2 - x["group"]}
    )
    pq.write_table(pq.read_table(table).sort_by("group"), table)
    page = visit(first, second, short)
    page.select_option("#step", "2")
    page.select_option("#filter", "Rewards differ")
    page.fill("#search", "what")
    page.click("#groups button >> nth=2")
    page.click("text=Best and worst")

    def place(run):
        page.select_option("#run", run)
        controls = [page.input_value(x) for x in ("#step", "#filter", "#search")]
        return controls + texts(page, '[aria-pressed="true"]')

    before = place("0")
    assert place("1") == before
    assert page.get_attribute("#groups button >> nth=0", "aria-pressed") == "true"
    assert place("2")[:3] == ["1", "Rewards differ", "what"]
    assert "Step 2 is not available" in page.text_content("#coverage")
    assert place("0") == before


def test_an_episode_has_a_legend_for_its_observations(train, copy_run, visit):
    run = train({"env": parts.Echo, "reward": [], "rollout.max_new_tokens": 60, "train.steps": 1})
    page = visit(run.dir, copy_run())
    assert "Observations and prompts came from the env" in page.text_content("#color-legend")
    style = "node => getComputedStyle(node).backgroundColor"
    places = ("#color-legend .observation", "#group .observation", "#group .text span[title]")
    key, observation, sampled = (page.locator(x).first.evaluate(style) for x in places)
    assert key == observation != sampled
    page.select_option("#run", "1")
    assert "Observations" not in page.text_content("#color-legend")


def test_the_page_fits_a_phone(copy_run, visit, page):
    page.set_viewport_size({"width": 360, "height": 740})
    folders = [copy_run(letter * 70) for letter in "abc"]
    stored = json.loads((folders[1] / "run.json").read_text())
    stored["settings"]["data"]["system_prompt"] = "x" * 300
    (folders[1] / "run.json").write_text(json.dumps(stored))
    visit(*folders).click("#more summary")
    page.locator('[data-metric="grad_norm"] canvas').wait_for()
    page.select_option("#kind", "evals")
    for view in page.locator("#views button").all():
        view.click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
