"""Running the command in this process."""

import json

from click.testing import CliRunner

from autotune.cli.main import main


def run(*words, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def run_json(*words, status=0):
    return json.loads(run(*words, "--json", status=status).stdout)
