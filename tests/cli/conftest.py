import pytest

from turnout.cli.main import main


@pytest.fixture
def turnout(capsys):
    """Runs the command in this process, for its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run
