"""Images from rows, environments, tools and requests, against the stock processors and models."""

import json
import shutil
from functools import cache

import httpx
import numpy as np
import pytest

import burnish
from burnish.chat.chat_format import Reply
from burnish.chat.image_files import to_data_url
from burnish.chat.image_parts import load_images
from burnish.chat.messages import parse_messages
from burnish.chat.renderer import Conversation
from burnish.chat.tool_calls import ParsedCall
from burnish.config.env import EnvConfig
from burnish.config.load import load_config
from burnish.envs.adapter import EnvAdapter, EnvSpec
from burnish.images import images_in, plain_ids
from burnish.launch.inputs import load_tasks
from burnish.launch.prepare_tasks import make_chat, make_length_filter
from burnish.model import loading
from burnish.rollout.context import TokenContext
from burnish.runs.tables import read_table
from tests.support import parts, stock, tiny, vision
from tests.support.engine import Engine

pytestmark = pytest.mark.models

WIDE, OTHER, TALL = vision.make_image(0), vision.make_image(1), vision.make_image(2, 8, 16)
IMAGES = {image.digest: image for image in (WIDE, OTHER, TALL)}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: vision.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def tiny_model(checkpoint):
    return lambda: checkpoint("idefics3")


@pytest.fixture
def tasks_file(tmp_path):
    for name, image in IMAGES.items():
        (tmp_path / f"{name}.png").write_bytes(image.data)
    rows = [{"question": "what is it?", "image": f"{name}.png", "answer": "a"} for name in IMAGES]
    return parts.write_jsonl(tmp_path / "tasks.jsonl", rows)


def open_chat(folder, **settings):
    config = load_config(None, {"model": str(folder), "model.vision": "frozen"} | settings)
    return config, make_chat(config, loading.load_tokenizer(config.model), None)


def user(*items):
    parts = [x if isinstance(x, str) else {"type": "image", "image": x.data} for x in items]
    return {"role": "user", "content": parts}


def tokenize(chat, *messages):
    conversation = Conversation(load_images(parse_messages([*messages]), None), (), "The test")
    return TokenContext.start(chat, conversation).tokens


def assert_row_is_stock(reference, row):
    """The row's prompt, and its response's log-probs up to any placeholder, are the stock ones."""
    content = [*map(IMAGES.get, row["images"]), "what is it?"]
    assert row["prompt_ids"] == reference.inputs(content).input_ids[0].tolist()
    ids = [*row["response_ids"], vision.PLACEHOLDER]
    if response := ids[: ids.index(vision.PLACEHOLDER)]:
        expected = reference.logprobs(content, response).tolist()
        assert row["logprobs"][: len(response)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_tokens_are_the_stock_processors(checkpoint, family):
    (_, chat), reference = open_chat(checkpoint(family)), vision.Stock(checkpoint(family))
    for content in ([WIDE, "what?"], ["compare\n", TALL, WIDE, "\nwith ", OTHER]):
        tokens = tokenize(chat, user(*content))
        assert tokens == reference.prompt_ids(content)
        as_parts = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"}
            for x in content
        ]
        unexpanded = reference.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": as_parts}], add_generation_prompt=True
        )
        assert chat.image_tokenizer.collapse(tokens) == unexpanded["input_ids"]

    spelled = f"a {chat.image_processor.marker} <image> \N{OBJECT REPLACEMENT CHARACTER}"
    tokens = tokenize(chat, {"role": "system", "content": spelled}, user(spelled, WIDE))
    assert images_in(tokens) == [WIDE]
    assert vision.PLACEHOLDER not in tokens + tokenize(chat, user(spelled))


def test_an_images_newlines_may_share_a_token_with_the_text(checkpoint):
    _, chat = open_chat(checkpoint("gemma3"))
    chat.tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    tokens = tokenize(chat, user("a\n", WIDE, TALL, "\n\nb"))
    assert chat.tokenizer.encode("\n" * 3)[0] in tokens
    expected = chat.tokenizer.encode("<s><user>a\n<boi><boi>\n\nb</s><assistant>")
    assert chat.image_tokenizer.collapse(tokens) == expected


def test_truncation_keeps_each_image_whole(tiny_model, tasks_file):
    row = {"prompt": "a" * 99 + "<image>" + "b" * 99, "images": [f"{WIDE.digest}.png"]}
    expected = vision.Stock(tiny_model()).prompt_ids(["aaa", WIDE, "bb"])
    data = {"data": str(parts.write_jsonl(tasks_file, [row])), "data.overlong": "cut"}
    config, chat = open_chat(tiny_model(), **data, **{"data.max_prompt_tokens": len(expected)})
    lengths = make_length_filter(config, loading.load_architecture(config.model), chat)
    (tokenized,) = lengths.tokenize(load_tasks(config).train[0])
    assert lengths.fit(tokenized).prompt_ids == expected


def test_a_run_trains_saves_its_images_and_resumes(train, tiny_model, tmp_path):
    def reward(response, prompt, image):
        assert prompt == "what is it?"
        return parts.hash_reward(response.encode()) + image.width

    settings = {"reward": reward, "run.mirror": str(tmp_path / "mirror")}
    run, reference = train(settings), vision.Stock(tiny_model())
    for row in stock.rollouts(run.dir, 1):
        assert_row_is_stock(reference, row)
        assert int(row["reward"]) == IMAGES[row["images"][0]].size[0]
    resumed = train(settings | {"train.steps": 3, "run.dir": tmp_path / "elsewhere"})
    assert resumed.metrics[:3] == run.metrics
    for folder in (run.dir, resumed.dir):
        assert {file.name for file in (folder / "images").iterdir()} == {f"{x}.jpg" for x in IMAGES}
    (tmp_path / f"{WIDE.digest}.png").write_bytes(vision.make_image(9).data)
    with pytest.raises(burnish.UserError, match="`data.train` have changed"):
        train(settings | {"train.steps": 4})


def test_a_resume_with_other_processor_files_is_refused(train, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    train({"model": str(folder), "train.steps": 1})
    file = folder / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"]["do_normalize"] = False
    file.write_text(json.dumps(settings))
    with pytest.raises(burnish.UserError, match="the processor files of `model.name` have changed"):
        train({"model": str(folder)})


@pytest.mark.parametrize(("split_version", "count"), [(1, 0), (2, 0), (3, 0), (4, 1)])
def test_a_run_from_before_images_still_ignores_an_image_column(tmp_path, split_version, count):
    (tmp_path / "wide.png").write_bytes(WIDE.data)
    file = parts.write_jsonl(tmp_path / "old.jsonl", [{"prompt": "a", "image": "wide.png"}])
    config = load_config(None, {"data.train": str(file), "data.val_fraction": 0})
    (task,) = load_tasks(config, split_version).train[0]
    assert len(task.images) == count


def test_a_fork_cannot_add_images(train, tmp_path):
    parent = train({"train.steps": 1}, data=[{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}])
    with pytest.raises(burnish.UserError, match="the data has images, and that run loaded"):
        train({"run.fork_from": parent.dir, "run.dir": tmp_path / "fork"})


@pytest.mark.parametrize("replaced", [False, True])
def test_an_older_checkpoints_export_has_the_template_of_its_run(tmp_path, replaced):
    """Only its processor's template shows images, and a processor prefers that template's file."""
    folder = vision.save_model(tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    model = {"name": str(folder), "vision": "frozen"}
    if replaced:
        model["chat_template"] = template = template.replace("<s>", "<s>look ")
    with burnish.Policy(model) as policy:
        export = policy.save(tmp_path / "export", optimizer=False)
    assert vision.Stock(export).processor.chat_template == template


def test_sft_and_dpo_score_their_responses_given_the_image(train, tiny_model, tmp_path):
    reference = vision.Stock(tiny_model())
    response = reference.processor.tokenizer.encode("cat</s>")
    rows = [
        {"prompt": "what?", "image": x.data, "chosen": "cat", "rejected": "dog"}
        for x in (WIDE, TALL)
    ]
    settings = {"model": str(tiny_model()), "data": rows, "rollout": {"prompts_per_step": 2}}
    sft, dpo = (
        burnish.train(
            **settings, algorithm=x, train={"steps": 2, "lr": 1e-3}, run={"dir": tmp_path / x}
        )
        for x in ("sft", "dpo")
    )
    expected = -sum(reference.logprobs([x, "what?"], response).mean() for x in (WIDE, TALL)) / 2
    assert sft.metrics[1]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert dpo.metrics[2]["loss"] < dpo.metrics[1]["loss"]


class Slides(burnish.Env):
    def reset(self, image):
        assert image.size in (WIDE.size, TALL.size)
        return "what is it?"

    def step(self, response):
        return burnish.Step(["next ", TALL.to_pil()], reward=parts.hash_reward(response.encode()))


def test_an_environments_images_are_observed_and_not_trained(train):
    run = train(env={"name": Slides, "max_turns": 2, "max_tokens": 200}, **{"train.steps": 1})
    rows = [row for row in stock.rollouts(run.dir, 1) if 0 in row["response_mask"]]
    assert rows
    assert all(len(row["images"]) == 2 and row["images"][0] in IMAGES for row in rows)
    assert run.metrics[1]["mismatch/prob_error"] < 1.0001


def test_an_array_as_an_observation_is_refused_with_the_cause():
    class Frames(Slides):
        def reset(self):
            return np.asarray(TALL.to_pil())

    env = EnvAdapter(EnvSpec(EnvConfig(name="frames"), {"frames": Frames}), parts.make_task())
    with pytest.raises(TypeError, match="should be text, a PIL image or a list"):
        env.open()


@pytest.mark.parametrize(
    "result", [["here", TALL.to_pil()], {"photos": [TALL.to_pil()], "zoom": 2}], ids=type
)
def test_a_tools_image_is_shown_if_the_template_allows(tiny_model, result):
    def look():
        """Take a photo."""
        return result

    env = EnvAdapter(EnvSpec(EnvConfig(tools="look"), {"look": look}), parts.make_task())
    reply = Reply({}, {}, [ParsedCall("look", {})])
    turn = {"role": "assistant", "content": "", "tool_calls": [reply.calls[0].as_tool_call()]}
    messages = [user("what?"), turn, *env.respond(reply, last=False).messages]
    (image,) = images_in(tokenize(open_chat(tiny_model())[1], *messages))
    assert image.to_pil() == TALL.to_pil()
    _, blind = open_chat(tiny_model(), **{"model.chat_template": tiny.TEMPLATE})
    with pytest.raises(burnish.UserError, match="leaves out an image in a `tool` message"):
        tokenize(blind, *messages)


def agent(base_url, api_key, prompt):
    """Sends the row's image, and then another."""
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = httpx.post(
            f"{base_url}/chat/completions",
            json={"messages": messages},
            headers={"x-api-key": api_key},
            trust_env=False,
        ).json()["choices"][0]["message"]
        part = {"type": "image_url", "image_url": {"url": to_data_url(TALL)}}
        messages += [reply, {"role": "user", "content": [part]}]
    return reply["content"]


def test_an_agent_gets_its_rows_image_and_may_send_more(train):
    run = train({"agent": agent, "env.max_tokens": 200, "train.steps": 1})
    rows = stock.rollouts(run.dir, 1)
    joined = {tuple(row["images"]) for row in rows if 0 in row["response_mask"]}
    assert joined == {(digest, TALL.digest) for digest in IMAGES}
    assert run.metrics[1]["mismatch/prob_error"] < 1.0001


def test_the_other_commands_take_images(command, tiny_model, tasks_file, tmp_path):
    settings = [f"model={tiny_model()}", "rollout.max_new_tokens=4"]
    graded = [*settings, "reward=exact", "grading.workers=0"]
    reference = vision.Stock(tiny_model())

    status, output, _ = command("data", tasks_file, *settings)
    assert (status, "Duplicate" in output) == (0, False)
    assert f"max {len(reference.prompt_ids([WIDE, 'what is it?']))}." in output
    assert "[image of 12 x 8 pixels]what is it?" in command("data", tasks_file)[1]

    assert command("eval", *graded, f"data={tasks_file}", "--responses", "a.parquet")[0] == 0
    assert_row_is_stock(reference, read_table(tmp_path / "a.parquet")[0])

    arguments = [f"data={tasks_file}", "--keep-unfinished", "--output", "a.jsonl"]
    assert command("generate", *settings, *arguments)[0] == 0
    row = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    assert load_images(parse_messages(row["messages"]), None)[0]["images"] == [WIDE]


def test_a_policy_takes_image_parts(tiny_model):
    with burnish.Policy(str(tiny_model()), rollout={"max_new_tokens": 2}) as policy:
        ((sample,),) = policy.sample([[user(WIDE, "what?")]], samples_per_prompt=1)
    expected = vision.Stock(tiny_model()).inputs([WIDE, "what?"]).input_ids[0].tolist()
    assert list(plain_ids(sample.prompt_ids)) == expected


@pytest.mark.usefixtures("forked", "worker_pids")
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_an_engine_gets_the_images(train, checkpoint, tmp_path, kind):
    engine = Engine(kind, folder := checkpoint("gemma3"))
    settings = {"model": str(folder), "rollout.engine": kind, "engine.urls": [engine.url]}
    settings |= {"rollout.max_new_tokens": 3, "rollout.samples_per_prompt": 2}
    try:
        run, reference = train(settings), vision.Stock(folder)
        for row in stock.rollouts(run.dir, 1):
            assert_row_is_stock(reference, row)
        assert run.metrics[2]["mismatch/prob_error"] < 1.001
        engine.processor.full_image_sequence += "a"
        with pytest.raises(burnish.UserError, match="other tokens than the model's processor"):
            train(settings | {"run.dir": tmp_path / "other", "rollout.prompts_per_step": 1})
    finally:
        engine.stop()
