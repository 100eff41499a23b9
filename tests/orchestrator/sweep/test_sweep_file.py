import dataclasses
import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from stallscope.errors import InputError
from stallscope.orchestrator.sweep import reference
from stallscope.orchestrator.sweep.description import describe
from stallscope.orchestrator.sweep.reader import plan_from_file
from stallscope.settings import environment, script_args

DOCS = Path(__file__).parents[3] / "docs"
CLEAN = """\
script: train.py
args: [--data, données 1, --lr, 1e-3]
steps: 1000
base:
  ranks_per_node: 2
vary:
  loader.num_workers: [0, 4]
  memory.pin: [false, true]
  network.bandwidth: [unlimited, 1Gbit]
"""
NESTED = """\
vary:
  network: {bandwidth: [none, 125MB/s, 1 Gbps]}
  memory:
    pin:
      - no
      - Yes
  loader:
    num-workers: ["0", 4.0]
  ranks_per_node: 2
Steps: 1e3
args: --data 'données 1' --lr 1e-3
script: ./train.py
"""
ANCHORED = CLEAN.replace("base:\n  ranks_per_node: 2", "base:\n  <<: &shape {ranks_per_node: 2}")
SPELLINGS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "carriage returns": CLEAN.replace("\n", "\r").encode(),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").replace("\n", "\t\n").encode(),
    "one tab among spaces": CLEAN.replace("  memory", "\tmemory").encode(),
    "no-break spaces": CLEAN.replace("  ", "\u00a0\u00a0").encode(),
    "a latin-1 comment": "# café\n".encode("latin-1") + CLEAN.encode(),
    "document markers": f"---\n{CLEAN}...\n---\n".encode(),
    "nested and reordered": NESTED.encode(),
    "a merge": ANCHORED.encode(),
    "flags with their values": re.sub("args: .*", "args:\n- --data\n- données 1\n- --lr 1e-3", CLEAN).encode(),
    "a list of settings": re.sub(r"(?m)^  ", "  - ", CLEAN).encode(),
    "json": json.dumps(YAML(typ="base").load(CLEAN), indent="\t").encode(),
}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes essais é"
    folder.mkdir()
    (folder / "train.py").touch()
    return folder


@pytest.fixture
def read(folder):
    def read(content, *overrides, **options):
        (folder / "sweep.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return plan_from_file(folder / "sweep.yaml", *overrides, **options)

    return read


@pytest.fixture
def refusal(read):
    def refusal(content):
        with pytest.raises(InputError) as error:
            read(content)
        return str(error.value)

    return refusal


def test_a_clean_file_gives_the_grid_with_the_baseline_first(read, folder):
    plan = read(CLEAN)
    assert (plan.script, plan.workdir) == (str(folder / "train.py"), str(folder))
    assert plan.args == ["--data", "données 1", "--lr", "1e-3"]
    assert (plan.steps, plan.warmup, len(plan.configs), len(plan.trials)) == (1000, 5, 8, 24)
    assert list(plan.configs[0]["settings"].values()) == [1, 2, 0, False, "unlimited"]
    assert str(folder) not in describe(plan)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_equal_meanings_give_the_same_plan(read, spelling):
    assert read(SPELLINGS[spelling]) == read(CLEAN)


@pytest.mark.parametrize(
    "text", ["1e-3", "010", "1.10", "yes", "on", "no", "0x1F", "1_000", "12:30", "2024-01-02", "-0"]
)
def test_values_for_the_script_stay_the_text_that_was_typed(read, text):
    plan = read(f"script: train.py\nargs: [{text}]\nvary:\n  args.v: {text}\n  env.V: [{text}]")
    chosen = plan.configs[0]["settings"]
    assert " ".join(script_args(plan.args, chosen)).replace("=", " ") == f"{text} --v {text}"
    assert environment(chosen) == {"V": text}


def test_values_that_python_calls_equal_are_different_configs(read):
    assert len(read("script: train.py\nvary: {args.x: [1, 1.0, true, 'true', '1']}").configs) == 4


def test_null_leaves_a_setting_to_the_script(read):
    configs = read("script: train.py\nvary: {loader.num_workers: [null, 8]}").configs
    assert [config["settings"].get("loader.num_workers", "own") for config in configs] == ["own", 8]


def test_a_tilde_is_the_home_folder(read, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    plan = read("script: ~/train.py\ndata: ~\nargs: --a ~/x --b=~/y c~\nbase: {args.d: ~/z}")
    assert (plan.script, plan.data) == (f"{folder}/train.py", [str(folder)])
    words = script_args(plan.args, plan.configs[0]["settings"])
    assert words == ["--a", f"{folder}/x", f"--b={folder}/y", "c~", "--d", f"{folder}/z"]


def test_one_at_a_time_changes_one_setting_of_the_base(read):
    plan = read("module: a.b\ndesign: one_at_a_time\nbase: {args.x: 2}\nvary: {args.x: [1, 2, 3], args.y: [a, b]}")
    pairs = [(config["settings"]["args.x"], config["settings"]["args.y"]) for config in plan.configs]
    assert pairs == [(2, "a"), (1, "a"), (3, "a"), (2, "b")]
    assert plan.module and plan.script == "a.b"


def test_an_override_holds_for_every_config(read):
    plan = read(CLEAN, {"loader.num_workers": 1})
    assert [config["settings"]["loader.num_workers"] for config in plan.configs] == [1] * 4


def test_a_workload_is_given_the_data(read):
    plan = read("workload: ResNet34\ndata: photos\nargs: --generate\ntimeout: 2min\nparallel: 2")
    assert Path(plan.script).is_file() and plan.args == ["--generate", "--data", "photos"]
    assert (plan.timeout_s, plan.parallel) == (120, 2)


def test_data_need_not_exist_here_for_a_cluster(read, refusal):
    assert read("script: train.py\ndata: /no/such", local=False).data == ["/no/such"]
    assert "line 2: data: there is nothing at /no/such" in refusal("script: train.py\ndata: /no/such")


def test_all_mistakes_come_at_once_with_their_lines(refusal):
    lines_and_advice = [
        ("script: trian.py", "there is no file"),
        ("stpes: 10", "Did you mean steps?"),
        ("repeats: 0", "from 1 to"),
        ("repeats: 2", "repeated (first on line 3)"),
        ("nodes: 2", "put it under base or vary"),
        ("base: {cpu.threads: [1, 2]}", "move it to vary"),
        ("vary:", None),
        ("  loader.num_worker: [0]", "Did you mean loader.num_workers?"),
        ("  network.bandwidth:", None),
        ("    - 1Gbit", None),
        ("    - 10", "network.bandwidth: '10' has no unit"),
        ("  network: {bandwidth: 2Gbit}", "network.bandwidth is repeated (first on line 9)"),
        ("  memory.pin: []", "empty list"),
        ("  args.size: [[1, 2]]", "found a list"),
        ("  storage.cache: cold", "give their paths as data"),
        ("args: --name 'open", "no closing quotation"),
    ]
    reported = refusal("\n".join(line for line, _ in lines_and_advice)).splitlines()[1:]
    expected = [(number, advice) for number, (_, advice) in enumerate(lines_and_advice, 1) if advice]
    for message, (number, advice) in zip(reported, expected, strict=True):
        assert f"sweep.yaml, line {number}: " in message and advice in message


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 30}]\n" for n in range(5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("- a", "line 1: a sweep file has"),
        ("steps: 3", "nothing to run"),
        ("script: train.py\nworkload: digits", "line 2: script and workload"),
        ("script: train.py\nargs: [a, b\nsteps: 3", "line 2: 'args: [a, b' is not valid YAML"),
        ("script: train.py\n---\nscript: train.py", "line 3: a second document"),
        ("script: train.py\nargs: !!python/object/apply:os.system [x]", "line 2: the tag"),
        ("script: train.py\nargs: &loop [*loop]", "line 2: *loop"),
        ("script: train.py\nargs: \x01", "line 2: remove the control character"),
        ("script: train.py\nargs: \u2013lr 1", "line 2: args: '\u2013lr'"),
        ("script: train.py\nargs: é".encode("latin-1"), "line 2: 'args: \ufffd' is not UTF-8"),
        ("script: train.py\nsteps: 5\nwarmup: 5", "line 3: warmup 5 leaves none"),
        ("script: train.py\nvary:\n  ranks_per_node: [2, 3]\n  batch.global: 8", "line 4: batch.global 8 does not"),
        ("script: train.py\nbase: {batch.global: 8, batch.per_rank: 8}", "keep one"),
        ("script: train.py\nbase: {cpu.threads: 2, env.OMP_NUM_THREADS: 4}", "both set OMP_NUM_THREADS"),
        ("#" * 200_000, "limit of 128 KiB"),
        ("args: " + "[" * 50_000, "limit of 8 levels"),
        (BOMB, "limit of 3000 keys and values"),
        ("script: train.py\nvary:\n" + "".join(f"  args.a{n}: [1, 2]\n" for n in range(200)), "limit of 5000 trials"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_the_place_and_the_reason(refusal, content, message):
    assert message in refusal(content)


def test_a_missing_or_endless_file_is_refused(tmp_path):
    for path, message in ((tmp_path / "gone.yaml", "No such file"), (tmp_path, "directory"), ("/dev/zero", "limit")):
        with pytest.raises(InputError, match=message):
            plan_from_file(path)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(NESTED)), st.integers(0, 6), st.text("\n\t :-[]{},'\"&*!?|>#%@\\~<0é", max_size=4))
def test_a_slip_of_the_hand_gives_a_plan_or_a_message(read, place, deleted, typed):
    try:
        assert dataclasses.is_dataclass(read(NESTED[:place] + typed + NESTED[place + deleted :]))
    except InputError as error:
        assert "sweep.yaml" in str(error)


def test_the_published_schema_and_the_manuals_tables_are_current():
    """To renew them: python -m stallscope.orchestrator.sweep.reference docs"""
    assert json.loads((DOCS / "sweep.schema.json").read_text()) == reference.json_schema()
    page = (DOCS / "sweeps.md").read_text()
    assert "| `network.bandwidth` |" in page and reference.with_tables(page) == page


def test_the_schema_and_the_reader_agree(read):
    example = re.search(r"(?s)```yaml\n(.*?)```", (DOCS / "sweeps.md").read_text())[1]
    validator = jsonschema.Draft7Validator(reference.json_schema())
    validator.check_schema(validator.schema)
    for good in (example, "workload: digits\nvary: {loader: {num_workers: [null, 2]}, env: {A: 1}, memory.pin: yes}"):
        assert read(good, local=False).configs and validator.is_valid(YAML(typ="safe").load(good))
    for bad in ("vary: {loader.workers: 1}", "base: {nodes: 0}", "base: {nodes: [1, 2]}", "module: b", "step: 1"):
        assert not validator.is_valid(YAML(typ="safe").load(f"workload: digits\n{bad}"))
        with pytest.raises(InputError):
            read(f"workload: digits\n{bad}")


def test_writable_paths_start_at_the_sweep_file_and_need_not_exist(read):
    plan = read("workload: digits\nwritable: [outputs/, /mnt/shared]")
    assert plan.writable == [f"{plan.workdir}/outputs", "/mnt/shared"]
    assert read("workload: digits\nwritable: outputs").writable == plan.writable[:1]
