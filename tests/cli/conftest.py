import json

import pytest

from keras_bigdata.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in `tmp_path`, and gives its exit code and its output (parsed, with --json)."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        words = [*line.split(), *map(str, more)]
        code, printed = main(words), capsys.readouterr()
        return code, json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run
