"""Where the fixtures lie, and their form: JSON objects with one entry on each line."""

import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")


def read(name):
    return json.loads((FIXTURES / f"{name}.json").read_text("utf-8"))


def write(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")
