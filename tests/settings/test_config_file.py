import json
import tomllib

import pytest
import yaml

from stallscope.errors import InputError
from stallscope.settings import parse_assignments, script_args
from stallscope.settings.config_file import changed_text

DOCUMENT = {"data": {"batch_size": 32, "name": "7", "shuffle": True}, "lr": 0.1, "sizes": [1, 2], "a.b": {"c": 1}}
FILES = {
    "job.yaml": (yaml.safe_dump(DOCUMENT), yaml.safe_load),
    "job.json": (json.dumps(DOCUMENT), json.loads),
    "job.toml": (
        'lr = 0.1\nsizes = [1, 2]\n["a.b"]\nc = 1\n[data]\nbatch_size = 32\nname = "7"\nshuffle = true\n',
        tomllib.loads,
    ),
}


def changed(path, text, *assignments):
    path.write_text(text)
    return changed_text(path, parse_assignments(f"config.{each}" for each in assignments))


@pytest.mark.parametrize("name", FILES)
def test_a_new_value_has_the_type_that_the_jobs_parser_expects(tmp_path, name):
    text, parse = FILES[name]
    changes = "data.batch_size=64", "data.name=010", "data.shuffle=false", "lr=1e-5", "sizes.1=5", "a.b.c=[3, 4]"
    assert parse(changed(tmp_path / name, "\ufeff" + text, *changes)) == {
        "data": {"batch_size": 64, "name": "010", "shuffle": False},
        "lr": 1e-5,
        "sizes": [1, 5],
        "a.b": {"c": [3, 4]},
    }
    assert type(parse(changed(tmp_path / name, text, "lr=1"))["lr"]) is float


def test_the_rest_of_a_yaml_file_keeps_its_spelling(tmp_path):
    text = "# @package _global_\namp: yes\nrate: 1e-3\nmodel: !new:nets.Net\n  depth: ${depth}\nworkers: 2\n"
    assert changed(tmp_path / "job.yml", text, "workers=4") == text.replace("workers: 2", "workers: 4")


@pytest.mark.parametrize(
    ("name", "text", "change", "said"),
    [
        ("job.yaml", "data: {batch_size: 1}", "data.batchsize=2", "no key 'batchsize' there. Did you mean batch_size?"),
        ("job.yaml", "data: {batch_size: 1}", "data=2", "has a section there"),
        ("job.yaml", "", "data=2", "Add it to the file"),
        ("job.yaml", "a: [", "a=2", "cannot read"),
        ("job.toml", "a = ", "a=2", "cannot read"),
        ("job.py", "a = 1", "a=2", "use args.*"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, change, said):
    with pytest.raises(InputError) as raised:
        changed(tmp_path / name, text, change)
    assert said in str(raised.value) and name in str(raised.value)


@pytest.mark.parametrize(
    ("args", "style", "expected"),
    [
        ("", None, "--n 2 --amp"),
        ("", "hydra", "n=2 amp=true"),
        ("lr=1", None, "lr=1 n=2 amp=true"),
        ("--config-name big +n=1", None, "--config-name big +n=2 amp=true"),
        ("job.py --lr=1", None, "job.py --lr=1 --n=2 --amp"),
        ("--amp=False", None, "--amp=True --n=2"),
        ("--lr=1 --size 3", None, "--lr=1 --size 3 --n 2 --amp"),
        ("--tag a=b", None, "--tag a=b --n 2 --amp"),
        ("--cfg-options a=1 b=2", None, "--cfg-options a=1 b=2 --n 2 --amp"),
        ("lr=1", "equals", "lr=1 --n=2 --amp"),
    ],
)
def test_an_added_argument_follows_the_style_of_the_others(args, style, expected):
    assert script_args(args.split(), {"args.n": 2, "args.amp": True}, style) == expected.split()
