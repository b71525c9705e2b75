import json

import pytest


@pytest.fixture
def replicate(tmp_path):
    """Runs a replication script on the CPU, and returns its results."""

    def run(script, data, *options):
        file = tmp_path / "results.json"
        script.main([f"--data={data}", f"--json={file}", "--device=cpu", *map(str, options)])
        return json.loads(file.read_text())

    return run


@pytest.fixture
def usage_error(replicate, tmp_path, capsys):
    """Runs a script that must exit with a usage error, and returns its message."""

    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            replicate(*arguments)
        assert not (tmp_path / "results.json").exists()
        return capsys.readouterr().err

    return run
