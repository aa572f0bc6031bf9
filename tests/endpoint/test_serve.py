"""`burnish serve`, against stock `transformers`."""

import asyncio
import os
import re
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import openai
import pytest
import torch

from burnish.chat.image_files import to_data_url
from burnish.config.schema import RolloutConfig
from burnish.endpoint.protocol import ChatRequest
from burnish.inference.engine import Engine
from burnish.tools import serve, serving_session
from tests.support import parts, stock, tiny, vision
from tests.support.endpoint import byte_chat

USER = {"role": "user", "content": "what is 2+2?"}


@pytest.fixture
def serving(command, monkeypatch):
    """Runs the command in this thread, calls `use` in another with a client, and sends SIGTERM."""

    def run(use, *arguments):
        printed = Future()
        monkeypatch.setattr(serve, "print", lambda *x, **_: printed.set_result(x), raising=False)

        def use_and_stop():
            url, key = re.findall(r": (\S+)$", "\n".join(printed.result(60)), re.MULTILINE)
            try:
                assert re.fullmatch(r"http://127\.0\.0\.1:\d+/v1", url)
                use(openai.OpenAI(base_url=url, api_key=key))
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

        with ThreadPoolExecutor() as pool:
            client = pool.submit(use_and_stop)
            status, _, errors = command("serve", *arguments, "--port", 0)
            if not printed.done():
                printed.cancel()
            assert status == 128 + signal.SIGTERM, errors
            client.result()

    return run


def test_a_lora_checkpoint_is_served_with_its_runs_settings(serving, train, tmp_path, monkeypatch):
    settings = {"model.lora.rank": 2, "train.lr": 0.1, "data.system_prompt": "be brief"}
    run = train(settings | {"rollout.temperature": 0.5, "train.steps": 1})
    model, tokenizer = stock.load(run.model_dir), tiny.make_tokenizer()
    prompt = tokenizer.encode("<s><system>be brief</s><user>what is 2+2?</s><assistant>")
    batches, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda x: batches.append(len(x._sequences)) or step(x))

    def use(client):
        def sample(**fields):
            request = {"model": "m", "messages": [USER], "logprobs": True} | fields
            return client.chat.completions.create(**request, extra_body={"return_token_ids": True})

        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            sample(messages=[USER] * 4)
        for fields, temperature in [
            ({}, 0.5),
            ({"temperature": 2}, 2),
            ({"temperature": 1e-45}, 1),
        ]:
            completion = sample(seed=-1, n=8, **fields)
            assert completion.prompt_token_ids == prompt
            for choice in completion.choices:
                ids = torch.tensor([prompt + choice.token_ids])
                logits = model(ids).logits[0, len(prompt) - 1 : -1] / temperature
                expected = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
                found = [x.logprob for x in choice.logprobs.content]
                assert found == pytest.approx(expected.tolist(), abs=1e-4)
        assert choice.token_ids == logits.argmax(-1).tolist()
        assert max(batches) == 8

        def sample_ids(**fields):
            return [choice.token_ids for choice in sample(n=32, **fields).choices]

        assert sample_ids(seed=1) == sample_ids(seed=1) != sample_ids() != sample_ids()
        assert max(map(len, sample_ids(seed=1))) == 12
        assert max(map(len, sample_ids(seed=1, max_tokens=99))) == 48 - len(prompt) > 12

    serving(use, next((tmp_path / "run/checkpoints").iterdir()), "--max-model-len", 48)


def test_mistakes_are_reported_before_serving(command, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tiny_model(), "train.lr=1"], "`train.lr` would do nothing"),
            ([tiny_model(), "--port", taken.getsockname()[1]], "Give another --port"),
            (["./missing", "--port", 0], "there is no folder"),
        ]:
            status, _, errors = command("serve", *arguments)
            assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_what_is_streamed_early_is_a_prefix_of_the_reply(monkeypatch, opening):
    """The engine shows one more token at each update, of a reply whose parts all span tokens."""
    chat, words = byte_chat(), "é😀 and some more words"
    reply = f"{opening}{words}\n</think>\n\n{words} "
    tokens = chat.tokenizer.encode(f"{reply}Observation follows now:")
    shown, reports, last_shown = iter(range(1, len(tokens) + 1)), [], asyncio.Event()

    class Dictated(Engine):
        def tokens_so_far(self, request):
            if (count := next(shown, len(tokens))) == len(tokens):
                last_shown.set()
            return tuple(tokens[:count])

    async def generate(request):
        await last_shown.wait()
        return parts.make_trajectory(response=tokens)

    monkeypatch.setattr(serving_session, "_MIN_STREAM_INTERVAL", 0)
    monkeypatch.setattr(serving_session, "_SECONDS_PER_STREAM", 0)
    engine = Dictated(parts.make_network(vocab_size=len(chat.tokenizer)), chat, 999)
    session = serving_session.ServingSession("m", engine, RolloutConfig(), 999)
    session.sampler.generate = generate
    request = ChatRequest([USER], stop=("Observation follows now:",), on_progress=reports.append)
    (final,) = asyncio.run(session.complete(request)).choices
    expected = {"reasoning_content": words, "content": words} if opening else {"content": reply}
    assert final.message == {"role": "assistant", **expected}
    for field, whole in expected.items():
        texts = {x.choices[0].message.get(field, "") for x in reports}
        assert len(texts) > 2
        assert all(whole.startswith(text) for text in texts)


def test_a_run_of_a_vision_model_is_served_with_images(serving, train, tmp_path):
    image, folder = vision.make_image(0), vision.save_model(tmp_path / "model")
    part = {"type": "image_url", "image_url": {"url": to_data_url(image)}}
    request = {"messages": [{"role": "user", "content": [part, "what?"]}], "temperature": 1}
    request |= {"model": "m", "max_tokens": 1, "seed": 0, "logprobs": True}

    def use(client):
        reply = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
        reference, (choice,) = vision.Stock(folder), reply.choices
        assert reply.prompt_token_ids == reference.inputs([image, "what?"]).input_ids[0].tolist()
        expected = reference.logprobs([image, "what?"], choice.token_ids).item()
        assert choice.logprobs.content[0].logprob == pytest.approx(expected, abs=1e-4)

    serving(use, train({"train.steps": 0}, model=str(folder)).dir)
