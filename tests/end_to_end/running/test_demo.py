import pytest

from stallscope.analysis.report.build import build_report
from tests.support.load import assert_blames
from tests.support.sandbox import STALLSCOPE, Sandbox


@pytest.mark.alone
def test_the_demo_shows_a_slow_link_as_network_and_heavy_decoding_as_preprocess(tmp_path):
    with Sandbox() as sandbox:
        demo = sandbox.run(*STALLSCOPE, "demo", cwd=tmp_path)
        assert sandbox.processes() == []
    assert demo.returncode == 0, demo.stderr
    assert "network" in demo.stdout and "preprocess" in demo.stdout
    (run,) = tmp_path.glob("runs/demo-*")
    for config, cause in zip(build_report(run)["configs"][1:], ("network", "preprocess"), strict=True):
        assert_blames(config, cause)
