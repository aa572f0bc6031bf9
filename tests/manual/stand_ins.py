"""Small stand-ins for the models, files and services that the manual's examples name."""

import ast
import json
import shutil
import string

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.manual.pages import MODEL, blocks, read
from tests.support import parts, tiny, vision

ENVIRONMENT = {
    "TASKS_URL": "tasks.jsonl",
    "GRADER_API_KEY": "a-key-for-the-grader",
    "JUDGE_API_KEY": "a-key-for-the-judge",
    "DB_PASSWORD": "a-password-for-the-database",
    "TOOLS_TOKEN": "a-token-for-the-tools",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
ROW_FILES = {
    "guides/offline": ["chats.jsonl", "completions.jsonl", "pairs.jsonl"],
    "guides/rewards": ["responses.jsonl"],
    "guides/vision": ["charts.jsonl"],
    "reference/builtin-rewards": ["code.jsonl"],
}
"""For each page that shows rows of JSON, the file that each of its blocks is saved as."""

_PROGRAMS = {
    "my_reward.py": "def score(response, api_key):\n    return len(response) / len(api_key)\n",
    "tools.py": "def search(query, limit=3):\n    return [query] * limit\n",
    "my_agent.py": """
import json, os, sys, urllib.request

body = {"model": "any", "messages": [{"role": "user", "content": sys.stdin.read()}]}
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
print(json.load(reply)["choices"][0]["message"]["content"])
""",
    "server.py": """
from mcp.server.fastmcp import FastMCP

server = FastMCP("calculator")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
""",
    "site-packages/my_env.py": """
import verifiers as vf
from datasets import Dataset

def load_environment(num_examples=20):
    rows = Dataset.from_list([{"question": f"{n}?"} for n in range(num_examples + 2)])
    rubric = vf.Rubric([lambda completion: len(completion[-1]["content"])])
    train, held_out = rows.select(range(2, len(rows))), rows.select(range(2))
    return vf.SingleTurnEnv(dataset=train, eval_dataset=held_out, rubric=rubric)
""",
}


def save_guessing_model(folder, layers=2, heads=(9, 3)):
    """Save a tiny model that replies with a short random number, so that it is sometimes right.

    By default it has the query and KV heads of SmolLM2-135M, so the same parallel layouts suit it.
    """
    sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    sizes |= {"hidden_size": 8 * heads[0]}
    sizes |= {"num_hidden_layers": layers, "max_position_embeddings": 8192}
    module = tiny.make_module(**sizes, initializer_range=0.02)
    is_digit = torch.tensor([token in string.digits for token in tiny.VOCABULARY])
    next_token = (is_digit / 10).repeat(len(is_digit), 1)
    next_token[is_digit] *= 0.3
    next_token[is_digit, tiny.END] = 0.7
    optimizer = torch.optim.Adam([module.lm_head.weight], lr=0.05)
    with torch.no_grad():
        ids = torch.randint(len(is_digit), (16, 32))
        module.model.embed_tokens.weight *= 50  # The last token then outweighs the context.
        states = module.model(ids).last_hidden_state.flatten(0, 1)
    for _ in range(100):
        optimizer.zero_grad()
        logits = module.lm_head(states)
        torch.nn.functional.cross_entropy(logits, next_token[ids.flatten()]).backward()
        optimizer.step()
    module.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)


def write_models(folder):
    """Save tiny models in folders that have the names of the real ones."""
    save_guessing_model(folder / MODEL)
    qwen = ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B", "Qwen/Qwen2.5-1.5B-Instruct")
    for name in (MODEL.replace("135M", "360M"), MODEL.replace("135M", "1.7B"), *qwen):
        shutil.copytree(folder / MODEL, folder / name)
    tiny.save_model(folder / "Qwen/Qwen3.5-0.8B", "qwen3_5")
    vision.save_model(folder / "HuggingFaceTB/SmolVLM-256M-Instruct")


def write_files(folder):
    """Write the data, code and configs. Those that a page shows are taken from it."""
    tasks = [
        {"question": f"{n + n % 10} - {n}?", "answer": str(n % 10), "level": n % 3}
        for n in range(100)
    ]
    tasks = [task | {"tests": [{"input": "", "output": task["answer"]}]} for task in tasks]
    few = tasks[:8]
    programs = [{"task": task["question"], "tests": task["tests"]} for task in few]
    verl = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": task["question"]}],
            "reward_model": {"style": "rule", "ground_truth": task["answer"]},
        }
        for task in few
    ]
    tables = {
        "tasks.jsonl": tasks,
        "test.jsonl": few,
        "path/to/test.jsonl": few,
        "prompts.jsonl": [{"prompt": task["question"]} for task in few],
        "tickets.jsonl": [task | {"system": "billing", "options": "none"} for task in few],
        "quiz.jsonl": [task | {"choices": ["1", "2"], "answer": "B"} for task in few],
        "maths.parquet": few,
        "maths-test.parquet": tasks[8:10],
        "programs/first.jsonl": programs[:6],
        "programs-test.jsonl": programs[6:],
        "train.parquet": verl,
    }
    for page, names in ROW_FILES.items():
        for name, block in zip(names, blocks("json", read(page)), strict=True):
            tables[name] = list(map(json.loads, block.splitlines()))
    tables["responses.jsonl"] = [x | {"tests": few[0]["tests"]} for x in tables["responses.jsonl"]]
    for name, rows in tables.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        else:
            parts.write_jsonl(file, rows)

    texts = _PROGRAMS | {
        "tasks.csv": "question,answer\n17 + 9?,26\n",
        "rewards.py": blocks("python", read("guides/rewards"))[0],
        "hooks.py": _keep_definitions(blocks("python", read("guides/hooks"))[0]),
        "qlora.yaml": blocks("yaml", read("guides/one-gpu"))[0],
    }
    (folder / "site-packages").mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text)
    (folder / "charts").mkdir()
    (folder / "charts/17.png").write_bytes(vision.make_image(0).data)


def is_definition(statement):
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef)


def _keep_definitions(code):
    return "\n".join(map(ast.unparse, filter(is_definition, ast.parse(code).body)))


def make_judge():
    """Return a chat endpoint that gives every response a score of 1."""
    choice = {"message": {"role": "assistant", "content": "Score: 1"}, "finish_reason": "stop"}
    route = Route(
        "/v1/chat/completions", lambda _: JSONResponse({"choices": [choice]}), methods=["POST"]
    )
    return Starlette(routes=[route])


def make_mcp_server():
    """Return an HTTP app with the tools that the manual allows, and others that it leaves out."""
    from tests.envs.mcp_server import make_server

    server = make_server()
    for name in ("search", "fetch"):
        server.add_tool(lambda query: query, name)
    return server.streamable_http_app()
