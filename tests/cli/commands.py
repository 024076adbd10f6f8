"""Call the commands as a user does, in the current folder."""

import json

import onnx
from click.testing import CliRunner
from support import make_model

from sardonyx.cli.main import main

HOSTILE = "</title></svg><script>document.title='x'</script><img src=x>\x1b[2J\n../a=b"


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def report(*arguments, status=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def error(*arguments):
    """The one line that a failing command ends with."""
    result = invoke(*arguments)
    line = result.stderr.splitlines()[-1]
    assert result.exit_code != 0 and line.startswith("Error: "), result.output
    return line


def save(*arguments, path="m.onnx", external=False, **options):
    onnx.save(make_model(*arguments, **options), path, save_as_external_data=external, location="m.data")
    return path
