"""What a wheel and Ray's upload are made from. tests/end_to_end/install builds and uses a wheel."""

import os
import tomllib
import zipfile
from pathlib import Path

from stallscope.orchestrator.cluster.jobs import package_upload

REPOSITORY = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]


def modules():
    walk = os.walk(REPOSITORY / "stallscope", followlinks=True)
    return {Path(at, name).relative_to(REPOSITORY) for at, _, names in walk for name in names if name.endswith(".py")}


def test_pyproject_lists_every_package():
    assert set(SETUPTOOLS["packages"]) == {".".join(module.parent.parts) for module in modules()}


def test_pyproject_maps_each_linked_package_to_the_real_folder():
    folders = {name: REPOSITORY / name.replace(".", "/") for name in SETUPTOOLS["packages"]}
    linked = {name: folder.resolve() for name, folder in folders.items() if folder.is_symlink() or name == "stallscope"}
    assert {name: REPOSITORY.resolve() / folder for name, folder in SETUPTOOLS["package-dir"].items()} == linked


def test_rays_upload_holds_every_module(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    upload = package_upload()
    (package,) = upload["py_modules"]
    archive = tmp_path / "package.zip"
    create_package(package, archive, include_gitignore=True, include_parent_dir=True, excludes=upload["excludes"])
    assert {Path(name) for name in zipfile.ZipFile(archive).namelist() if name.endswith(".py")} == modules()
