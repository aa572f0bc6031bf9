"""Prints the config reference with its tables of keys regenerated. Run by `make docs`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

from burnish.config.keys import KEYS, flatten
from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.runs.identity import FREE_KEYS

PAGE = Path(__file__).parent / "reference/config.md"
MARK = "<!-- `make docs` writes what follows from src/burnish/config/schema.py. -->\n"


def page() -> str:
    defaults = flatten(config_tree(Config()))
    rows = []
    for key, field in KEYS.items():
        if (heading := f"### `{key.partition('.')[0]}`") not in rows:
            rows += ["", heading, "", "| Key | Default | Meaning |", "|---|---|---|"]
        default = yaml.safe_dump(defaults[key], default_flow_style=True).partition("\n")[0]
        meaning = " ".join((field.description or "").split())
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if len(choices) > 1:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        rows.append(f"| `{key}`{' †' if key in FREE_KEYS else ''} | `{default}` | {meaning} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(rows)


if __name__ == "__main__":
    print(page())
