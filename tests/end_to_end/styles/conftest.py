import pytest

from tests.support.sandbox import Sandbox

from .launches import Launcher


@pytest.fixture(scope="package")
def launch(tmp_path_factory):
    with Sandbox() as sandbox:
        launcher = Launcher(sandbox, tmp_path_factory)
        yield launcher
        launcher.close()
