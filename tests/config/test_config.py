"""Loading configs from recipes, YAML files and overrides, and the errors for bad ones."""

import io
import sys

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import burnish
from burnish import UserError
from burnish.config.keys import KEYS, flatten
from burnish.config.load import RECIPES, config_tree, dump_config, load_config, parse_overrides
from burnish.config.syntax import format_yaml
from burnish.runs.identity import FREE_KEYS, LOCATION_KEYS, find_forbidden_changes


def from_arguments(*arguments, source=None):
    return load_config(source, parse_overrides(arguments))


@pytest.fixture
def from_text(tmp_path):
    def load(text, *arguments):
        (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
        return from_arguments(*arguments, source=str(tmp_path / "job.yaml"))

    return load


def test_the_defaults():
    expected = {
        "model.dtype": "auto",
        "data.shuffle": True,
        "reward": "math",
        "algorithm.name": "grpo",
        "algorithm.kl_coef": 0,
        "rollout.temperature": 1,
        "rollout.top_p": 1,
        "rollout.engine": "builtin",
        "rollout.max_lag": 0,
        "train.optimizer": "adamw",
        "train.max_grad_norm": 1,
        "train.micro_batch_tokens": "auto",
        "train.backend": "torch",
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "train.weight_decay": 0,
        "train.minibatches": 1,
        "train.epochs": 1,
        "parallel.data": 1,
        "codec.name": "none",
    }
    printed = flatten(yaml.safe_load(dump_config(load_config())))
    assert {key: printed[key] for key in expected} == expected


def test_1e_6_is_a_number_in_files_in_overrides_and_to_other_readers(from_text):
    assert from_text("train: {lr: 1e-6, steps: 1e3}").train.lr == 1e-6
    assert from_text("data: {template_kwargs: {x: 1e-6}}").data.template_kwargs == {"x": 1e-6}
    config = from_arguments("train.lr=3e-6", "train.steps=1e3")
    assert (config.train.lr, config.train.steps) == (3e-6, 1000)
    assert yaml.safe_load(dump_config(config))["train"]["lr"] == 3e-6


@pytest.mark.parametrize(
    "text", ["no", "010", "12:30", "2026-01-02", "1e-6", "a: b # c", "[x]", "{x", "a=b"]
)
def test_text_in_an_override_stays_as_typed(text):
    assert from_arguments(f"data.system_prompt={text}").data.system_prompt == text


@pytest.mark.parametrize("text", ["no", "010", "12:30", "2026-01-02"])
def test_yaml_1_1_booleans_octals_and_dates_are_text(from_text, text):
    assert from_text(f"run: {{dir: {text}}}").run.dir == text


def test_lists_mappings_and_null_in_overrides():
    config = from_arguments(
        'rollout.stop=["\\n\\n", "</a>"]',
        "train.betas=[0.8, 0.9]",
        "train.max_grad_norm=null",
        "data.template_kwargs={a: 1}",
        "data.template_kwargs.enable_thinking=false",
        "reward=[math, {name: 'r.py:f', weight: 0.5}]",
        "eval={temperature: 1}",
    )
    assert config.rollout.stop == ("\n\n", "</a>")
    assert (config.train.betas, config.train.max_grad_norm) == ((0.8, 0.9), None)
    assert config.data.template_kwargs == {"a": 1, "enable_thinking": False}
    assert [(part.name, part.weight) for part in config.reward] == [("math", 1), ("r.py:f", 0.5)]
    assert config.eval.temperature == 1
    assert from_arguments("rollout.stop=Q:").rollout.stop == ("Q:",)


def test_a_bare_value_sets_a_sections_first_key_and_keeps_the_rest(from_text):
    config = from_text("model: {name: a, dtype: float32}\ndata: d.jsonl\ntrain:\n", "model=b")
    assert (config.model.name, config.model.dtype, config.data.train) == ("b", "float32", "d.jsonl")


def test_a_null_override_resets_a_section(from_text):
    config = from_text("model: {name: a, lora: {rank: 4, alpha: 8}}", "model.lora=null")
    assert (config.model.name, config.model.lora.rank, config.model.lora.alpha) == ("a", None, None)
    assert from_text("{}", "model.lora.rank=8", "model.lora=null").model.lora.rank is None


def test_inheritance_in_order_from_recipes_and_neighboring_files(from_text, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/deep.yaml").write_text("run: {seed: 7}\ntrain: {lr: 5}")
    (tmp_path / "base/near.yaml").write_text(
        "defaults: deep.yaml\ntrain: {lr: 2, steps: 3, epochs: 4}"
    )
    config = from_text(
        "defaults: [quickstart, base/near.yaml]\ntrain: {steps: 8, epochs: 2}", "train.epochs=9"
    )
    assert (config.rollout.max_new_tokens, config.run.seed) == (32, 7)
    assert (config.train.lr, config.train.steps, config.train.epochs) == (2, 8, 9)
    assert config.run.dir == "runs/job"


def test_variables(from_text, monkeypatch):
    monkeypatch.setenv("RATE", "2e-5")
    monkeypatch.setenv("ODD", "x: [${RATE}")
    monkeypatch.delenv("UNSET", raising=False)
    config = from_text(
        "train:\n  lr: ${RATE}\n  steps: ${UNSET:-4}\ndata:\n  system_prompt: ${ODD} $${x} $5",
        "run.dir=out/${RATE}",
    )
    assert (config.train.lr, config.train.steps, config.run.dir) == (2e-5, 4, "out/2e-5")
    assert config.data.system_prompt == "x: [${RATE} ${x} $5"
    assert from_text("rollout:\n  top_k: ${UNSET:-null}").rollout.top_k is None


def test_a_secret_is_stored_as_its_variable(from_text, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-very-secret-value")
    config = from_arguments("data.system_prompt=use ${JUDGE_API_KEY}", "run.dir=r")
    assert "very-secret" not in dump_config(config)
    assert from_text(dump_config(config)) == config
    assert find_forbidden_changes(config_tree(config), config) == []


@given(text=st.text(st.sampled_from("${}:-\\'\"#\n 1e.noé\x85"), max_size=12))
def test_a_printed_config_loads_back(tmp_path_factory, text):
    config = load_config(None, {"data": {"system_prompt": text}})
    file = tmp_path_factory.getbasetemp() / "printed.yaml"
    file.write_text(dump_config(config), encoding="utf-8")
    assert load_config(str(file)) == config
    assert dump_config(config) == format_yaml(config_tree(config))
    assert find_forbidden_changes(config_tree(config), config) == []


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "`train.stpes` is not a setting. Did you mean `train.steps`?"),
        ("trian.steps=3", "Did you mean `train.steps`?"),
        ("lr=1", "Did you mean `train.lr`?"),
        ("train.max_new_tokens=3", "Did you mean `rollout.max_new_tokens`?"),
        ("train.learning_rate=1", "Did you mean `train.lr`?"),
        ("modle=x", "Did you mean `model`?"),
        ("train.lr.x=1", "`train.lr.x` is not a setting"),
        ("train.steps", "key=value"),
        ("train.steps=many", "`train.steps` is 'many', but should be a valid integer"),
        ("train.steps=2.5", "`train.steps` is 2.5"),
        ("train.steps=true", "`train.steps` is True, but should be a number"),
        ("train.lr=-1", "`train.lr` is -1, but should be greater than or equal to 0"),
        ("train.lr=nan", "should be a finite number"),
        ("train.lr=", "`train.lr` is None"),
        ("train.optimizer=adam", "should be 'adamw', 'sgd', 'muon', or"),
        ("train.micro_batch_tokens=big", "should be a valid integer, or should be 'auto'"),
        ("rollout.top_p=0", "`rollout.top_p` is 0"),
        ("rollout.samples_per_prompt=1", "must be 2 or more"),
        ("train.minibatches=9", "must not exceed `rollout.prompts_per_step`"),
        ("eval.samples_per_prompt=4", "needs an `eval.temperature`"),
        ("train.min_lr_ratio=0.1", "without a `train.schedule`"),
        ("reward=", "`reward` is None, but should be a list"),
        ("reward=[]", "at least one reward"),
        ("reward=[{weight: 2}]", "lacks the entry `name`"),
        ("reward=[math", "not valid YAML"),
        ("run.device=tpu", "`run.device` is 'tpu'"),
        ("parallel.tensor=0", "`parallel.tensor`"),
        ("model.lora.alpha=8", "nothing without a `model.lora.rank`"),
        ("parallel.shards=2", "must divide `parallel.data`"),
        ("placement.cpus=2", "nothing in a run of one process"),
        ("placement.ray=ray://head:10001", "HOST:PORT"),
        ("engine=vllm", "The kind of engine is `rollout.engine`"),
        ("engine.retries=1", "nothing without a `rollout.engine`"),
        ("run.dir=${BURNISH_UNSET}", "environment variable is not set"),
    ],
)
def test_a_bad_override_gets_a_clear_error(argument, message):
    with pytest.raises(UserError) as raised:
        from_arguments(argument)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("parallel=2 run.device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("rollout.engine=sglang rollout.top_p=0.9", "from before that filtering"),
        ("rollout.engine=vllm engine.gpus=2", "must divide the number of the learner's ranks"),
        (
            "parallel=6 parallel.expert=4",
            "is 6. Lower `parallel.expert` to 3, or raise .* 8",
        ),
        ("parallel=4 parallel.shards=2 parallel.expert=4", "must divide `parallel.shards`"),
        ("parallel.sampler_tensor=2", "devices of their own"),
        ("parallel.sequence=true", "without a `parallel.tensor`"),
        ("parallel.virtual_stages=2", "without a `parallel.pipeline`"),
        ("rollout.engine=vllm moe.replay=true", "needs rollout.engine=builtin"),
        ("rollout.engine=sglang engine.transfer=direct", "shares the learner's GPUs"),
        ("rollout.engine=vllm engine=http://a:1 placement.samplers=2", "already running"),
        ("rollout.engine=vllm engine=http://user:word@a:1", "no password in it"),
        ("rollout.max_lag=1 rollout.reuse_tokens=5", "both sample and train"),
    ],
)
def test_an_impossible_layout_or_placement_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        from_arguments(*arguments.split())


ROWS = [{"prompt": f"What is {n} + 1?", f"column {n}": n + 1} for n in range(1000)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model": torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(100)))},
            "`model.name` is an object of type `Sequential`, .* model id or a folder",
        ),
        (
            {"model": "m", "data": [[row] for row in ROWS]},
            r"`data.train` is \[\[\{'prompt'.*\.\.\., but .* Give a file",
        ),
        ({"model": "m", "data": np.arange(900)}, "of type `ndarray`, .* Give a file"),
        ({"train": {"steps": "x" * 9000}}, r"is 'x+\.\.\., but should be a valid integer"),
        ({"rollout": {"stop": list(range(900))}}, "but should be a valid string.$"),
        ({"x" * 9000: 1}, r"`x+\.\.\.` is not a setting"),
    ],
)
def test_an_error_never_prints_a_large_value(settings, message):
    with pytest.raises(UserError, match=message) as raised:
        burnish.train(**settings)
    assert len(str(raised.value)) < 500


def test_shortening_a_value_does_not_expose_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-very-secret-value")
    with pytest.raises(UserError) as raised:
        load_config(None, {"train.steps": [{"x" * 185 + "a-very-secret-value": 1}]})
    assert "a-very" not in str(raised.value)


def test_a_long_changed_value_is_shown_where_it_differs():
    old, new = (
        load_config(None, {"data.system_prompt": f"{'Be brief. ' * 500}{word}{'!' * 5000}"})
        for word in ("Add", "Subtract")
    )
    (change,) = find_forbidden_changes(config_tree(old), new)
    message = change.describe()
    assert "brief. Add!" in message
    assert "brief. Subtract!" in message
    assert len(message) < 500


def test_max_lag_defaults_to_token_correction():
    assert from_arguments("rollout.max_lag=1").algorithm.correction == "token"
    chosen = from_arguments("rollout.max_lag=1", "algorithm.correction=none")
    assert chosen.algorithm.correction == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 1", "job.yaml: `train.stpes` is not a setting"),
        ("train: {lr: 1}\ntrain: {steps: 2}", "line 2: .*`train` is given twice"),
        ("train:\n\tlr: 1", "line 2: not valid YAML"),
        ("- a", "should hold sections"),
        ("defaults: job.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "no config file at .*gone.yaml"),
        ("defaults: quikstart", "Did you mean `quickstart`"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_file_gets_a_clear_error(from_text, text, message):
    with pytest.raises(UserError, match=message):
        from_text(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("data:\r\n  system_prompt: é\r\n".encode(encoding))
    assert load_config(str(tmp_path / "a.yaml")).data.system_prompt == "é"


def test_a_config_is_printed_as_utf_8_in_any_locale(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert command("config", "data.system_prompt=Réponds")[0] == 0
    assert yaml.safe_load(printed.getvalue())["data"]["system_prompt"] == "Réponds"


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_each_recipe_loads(recipe):
    assert load_config(recipe).model.name


def test_a_key_that_is_newer_than_a_run_takes_its_default():
    assert find_forbidden_changes({"train": {"lr": 1e-6}}, load_config()) == []
    assert set(KEYS) >= FREE_KEYS | LOCATION_KEYS


def test_the_chat_template_may_move_when_a_run_resumes():
    old, new = (load_config(None, {"model.chat_template": x}) for x in ("a.jinja", "b/a.jinja"))
    assert find_forbidden_changes(config_tree(old), new) == []
