"""The page in a real browser, with no network."""

import json
import shutil

import pytest

import burnish
from burnish.runs.tables import read_table
from tests.support import forking_agent, parts, runs, tiny, vision
from tests.support.browser import texts
from tests.support.engine import Engine

pytestmark = pytest.mark.browser

PAINTED = """(canvas, [r, g, b]) => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return pixels.some((x, n) => n % 4 == 0 && x == r && pixels[n + 1] == g && pixels[n + 2] == b);
}"""


def test_two_runs_side_by_side(train, visit, tasks_file, tmp_path):
    settings = {"data.val": tasks_file, "algorithm.kl_coef": 0.1, "train.steps": 4}
    first = train(settings | {"rollout.max_new_tokens": 40})
    second = train(settings | {"rollout.max_new_tokens": 2, "run.dir": tmp_path / "short"})
    page = visit(first.dir, second.dir)
    for name in "reward/mean val/reward response/length entropy kl mismatch/prob_error".split():
        canvas = page.locator(f'[data-metric="{name}"] canvas')
        assert canvas.evaluate(PAINTED, [0xD9, 0x73, 0x0D])
    titles = texts(page, '[data-metric="val/reward"] h3')
    assert titles == ["Training score, on the evaluation tasks"]
    shown = texts(page, '[data-metric="entropy"] .u-value')
    assert list(map(float, shown[1:])) == pytest.approx(
        [run.metrics[-1]["entropy"] for run in (first, second)], rel=1e-3
    )
    assert [page.locator(".run").nth(n).locator(".finding").count() for n in (0, 1)] == [0, 1]
    assert "rollout.max_new_tokens" in texts(page, ".finding code")
    assert texts(page, "table.settings >> nth=0 >> td") == ["rollout.max_new_tokens", "40", "2"]
    assert all("sampling" in text and "updating" in text for text in texts(page, ".phases"))
    page.click("#more summary")
    page.locator('[data-metric="grad_norm"] canvas').wait_for()


def test_the_time_bar_shows_waits_and_the_sampler(copy_run, visit):
    folders = [copy_run(), copy_run("lagged")]
    runs.write_agent_metrics(folders[0])
    runs.write_agent_metrics(folders[1], {"time/rollout": 1, "time/learner_idle": 1})
    page = visit(*folders)
    assert "waiting for environments 40%, 10 s" in texts(page, ".phases")[0]
    sampler = (
        "Sampler: mean batch size 9, occupancy 38%, prefix cache hits 80%, 3 preemptions, "
        "peak KV cache usage 95%."
    )
    background = "In the background: waiting for environments 10 s, waiting for grades 2 s."
    assert texts(page, ".phases p") == [sampler, background, sampler]


@pytest.mark.usefixtures("forked")
def test_a_run_with_a_lag_names_the_weights_that_sampled(train, visit):
    run = train({"rollout.max_lag": 1, "train.steps": 3, "rollout.max_new_tokens": 40})
    rows = [x for x in read_table(run.dir / "rollouts/step-000003.parquet") if x["group"] == 0]
    page = visit(run.dir)
    page.select_option("#step", "3")
    assert texts(page, ".status") == ["finished"]
    assert "waiting for samples" in page.text_content(".phases .legend")
    shown = [text.partition("weights of step ")[2] for text in texts(page, ".response > .note")]
    rows.sort(key=lambda row: -row["reward"])
    assert shown == [" to ".join(map(str, sorted({*row["versions"]}))) for row in rows]


@pytest.mark.usefixtures("forked")
def test_a_run_with_an_engine(train, visit, tiny_model):
    engine = Engine("vllm", tiny_model())
    try:
        run = train({"rollout.engine": "vllm", "engine.urls": [engine.url]})
    finally:
        engine.stop()
    rows = [x for x in read_table(run.dir / "rollouts/step-000001.parquet") if x["group"] == 0]
    best = max(rows, key=lambda row: row["reward"])
    page = visit(run.dir)
    assert texts(page, ".status") == ["finished"]
    assert "sending weights" in page.text_content(".phases .legend")
    assert "Sampler:" not in page.text_content(".phases")
    titles = [x.get_attribute("title") for x in page.locator("#group .text >> nth=0 >> span").all()]
    shown = [float(title.split()[1].rstrip(",")) for title in titles]
    assert shown == pytest.approx(best["logprobs"], abs=0.0051)


def test_the_browser_of_responses(train, visit, tasks_file):
    run = train({"data.val": tasks_file, "data.shuffle": False, "train.eval_every": 1})
    page = visit(run.dir)
    assert page.text_content("#count") == "6 of 6 groups"
    page.fill("#search", "IS 4+64?")
    assert page.text_content("#count") == "1 of 6 groups"

    rows = [
        row for row in read_table(run.dir / "rollouts/step-000002.parquet") if row["group"] == 1
    ]
    rows.sort(key=lambda row: -row["reward"])
    for text, row in zip(texts(page, "#group .text"), rows, strict=True):
        assert text == "".join(tiny.VOCABULARY[token] for token in row["response_ids"])
    tokens = page.locator("#group .text >> nth=0 >> span").all()
    alphas = [float(x.get_attribute("style").rstrip(");").rpartition(" ")[2]) for x in tokens]
    assert alphas == pytest.approx(
        [0.75 * (1 - 2.71828**x) for x in rows[0]["logprobs"]], abs=0.011
    )

    page.click("text=Best and worst")
    assert texts(page, "#group b") == [f"reward {row['reward']:.3g}" for row in (rows[0], rows[-1])]
    page.click("text=Early and late")
    assert "at only one step" in page.text_content("#group")
    page.select_option("#kind", "evals")
    assert [x[:6] for x in texts(page, "#group option:checked")] == ["Step 0", "Step 2"]
    page.select_option("#step", "1")
    assert page.text_content("#count") == "1 of 30 groups"
    page.fill("#search", "(no such text")
    assert (page.text_content("#count"), page.text_content("#group")) == ("0 of 30 groups", "")


def test_users_text_stays_text(train, visit, tmp_path):
    rows = [{"question": runs.HOSTILE, "answer": runs.HOSTILE}] * 3
    settings = {
        "data": parts.write_jsonl(tmp_path / "a.jsonl", rows),
        "data.system_prompt": runs.HOSTILE,
    }
    settings["run.dir"] = tmp_path / "<img src=x onerror=alert(1)>"
    run = train(settings, reward=lambda: {"reward": 1, runs.HOSTILE: 1})
    runs.rewrite(run.dir / "rollouts/step-000001.parquet", lambda _: {"response": runs.HOSTILE})
    with (run.dir / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 3, "__proto__": 1, "constructor": 2}), file=file)
    page = visit(run.dir)
    page.click("#more summary")
    page.locator('[data-metric="constructor"] canvas').wait_for()
    assert texts(page, "#group .text")[0] == runs.HOSTILE
    for place in ("#group .prompt", "#settings", "#more-charts"):
        assert runs.HOSTILE in page.text_content(place)
    assert run.dir.name in page.title()
    assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)


def test_a_long_run_shows_a_page_of_groups_at_a_time(copy_run, visit):
    runs.lengthen(folder := copy_run(), steps=20_000, tables=500)
    page = visit(folder)
    assert texts(page, '[data-metric="reward/mean"] .u-value') == ["last", "0.6318 (mean of 32)"]
    assert " of 500 steps" in page.text_content("#coverage")
    page.click("#groups >> text=Show more")
    assert page.locator("#groups button").count() == 201


def test_runs_with_no_steps_or_no_responses(train, visit, command, tiny_model, tmp_path):
    parts.write_jsonl(tmp_path / "sft.jsonl", [{"prompt": "a", "response": "b"}] * 2)
    settings = ["algorithm=sft", "data=sft.jsonl", "train.steps=2", "run.dir=sft"]
    assert command("train", f"model={tiny_model()}", *settings)[0] == 0
    page = visit(tmp_path / "sft", train({"train.steps": 0}).dir)
    assert page.locator('#charts [data-metric="loss"] canvas').count() == 1
    assert page.text_content("#coverage") == "This run has stored no responses of this kind."


def test_a_fork_with_split_and_crashed_episodes(train, visit, tmp_path):
    class Fragile(parts.Echo):
        def reset(self, prompt, answer):
            assert answer != 3
            return super().reset(prompt)

    forgetful = tiny.TEMPLATE.replace("m.content", "m.content[(m.role == 'assistant') | int :]")
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(forgetful))
    settings = {"model": model, "reward": [], "data.shuffle": False, "rollout.max_new_tokens": 40}
    parent = train(settings | {"train.steps": 1}, env=Fragile)
    fork = train(settings | {"run.fork_from": parent.dir, "run.dir": tmp_path / "f"}, env=Fragile)
    page = visit(fork.dir, parent.dir)
    assert "forked from run at step 1" in texts(page, ".run h3")[0]
    seconds = float(texts(page, ".phases h3 .note")[0].removesuffix(" s"))
    assert seconds == pytest.approx(fork.metrics[2]["time/step"], rel=0.06)
    page.select_option("#filter", "Rewards differ")
    assert any(heading.startswith("Part 2 of 3: 1 turn") for heading in texts(page, ".branch"))
    page.select_option("#filter", "Some crashed")
    assert page.text_content("#count") == "1 of 3 groups"
    assert texts(page, "#groups .note") == ["step 2, not graded"]
    assert "advantage" not in page.text_content("#group")
    assert ["crashed" in text for text in texts(page, ".response")] == [True] * 4


def test_images_are_shown_and_tell_tasks_apart(train, visit, tmp_path):
    class Slides(burnish.Env):
        def step(self, response):
            return burnish.Step(["next ", vision.make_image(9, 8, 16).to_pil()], len(response))

    widths = (12, 14)
    rows = [{"question": "what?", "image": vision.make_image(0, width).data} for width in widths]
    run = train(
        {"model": vision.save_model(tmp_path / "model", "idefics3"), "data": rows, "reward": []},
        env={"name": Slides, "max_turns": 2, "max_tokens": 300},
        **{"rollout.max_new_tokens": 60, "rollout.prompts_per_step": 2, "data.shuffle": False},
    )
    page = visit(run.dir)

    def image_widths(selector):
        script = "all => Promise.all(all.map(x => x.decode().then(() => x.naturalWidth)))"
        return page.locator(f"{selector} img").evaluate_all(script)

    assert image_widths("#groups") == [*widths, *widths]
    assert (image_widths("#group > .images"), {*image_widths(".response")}) == ([12], {8})
    assert any("[<image> 4 times]" in text for text in texts(page, "#group .observation"))
    page.click("text=Early and late")
    assert [x[:6] for x in texts(page, "#group select >> nth=0 >> option")] == ["Step 1", "Step 2"]

    shutil.rmtree(run.dir / "images")
    assert visit(run.dir).text_content("#group > .images") == "This image is not in the page."


def test_an_agents_calls_and_branches(train, visit):
    run = train(forking_agent.SETTINGS | {"train.steps": 1, "rollout.prompts_per_step": 1})
    # One episode crashed before its first call.
    crashed = {"response": "", "finish": "error", "reward": None}
    crashed |= {name: [] for name in ("response_ids", "response_mask", "logprobs")}
    runs.rewrite(run.dir / "rollouts/step-000001.parquet", lambda x: {} if x["sample"] else crashed)
    page = visit(run.dir)
    assert "0 tokens, crashed" in texts(page, ".response")[-1]
    card = page.locator("#group .response").first
    headings = texts(card, ".branch")
    assert [heading.split(",")[0] for heading in headings] == [
        "Branch 1 of 4: 3 calls",
        "Branch 2 of 4: 1 call",
        "Branch 3 of 4: 1 call",
        "Branch 4 of 4: 2 calls",
    ]
    assert headings[1].endswith("tokens of branch 1")
    given = "".join(texts(card, ".observation"))
    assert [given.count(text) for text in ("what is", "go on", "o far")] == [1, 1, 1]
