import json

from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.orchestrator.sweep.description import describe
from stallscope.orchestrator.sweep.plan import Plan, make_plan
from stallscope.settings import normalise, parse_settings

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)
VALUES = {
    "nodes": [1, 2],
    "loader.num_workers": [0, 2, "2"],
    "loader.prefetch_factor": [2, 4],
    "loader.data": ["real", "synthetic"],
    "network.bandwidth": ["unlimited", "1Gbit", "125MB/s"],
    "network.sync": [True, "no"],
    "network.compression": ["none", "fp16"],
    "nccl.p2p": [True, False],
    "args.lr": ["1e-3", 0.1, True],
}
config = st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in VALUES.items()})
configs = st.lists(config, min_size=1, max_size=8)


@quick
@given(configs, st.integers(1, 4), st.integers(0, 99))
def test_each_repeat_runs_every_config_once_before_the_next_begins(given, repeats, seed):
    plan = make_plan("train.py", given, repeats=repeats, seed=seed)
    ids = [config["id"] for config in plan.configs]
    assert [trial.repeat for trial in plan.trials] == [repeat for repeat in range(repeats) for _ in ids]
    assert sorted((trial.repeat, trial.config) for trial in plan.trials) == [
        (r, c) for r in range(repeats) for c in ids
    ]
    assert len({trial.id for trial in plan.trials}) == len(plan.trials)


@quick
@given(configs)
def test_configs_are_the_distinct_normal_forms_in_the_order_given(given):
    planned = [config["settings"] for config in make_plan("train.py", given).configs]
    normal = [{"nodes": 1, **normalise(parse_settings(config))[0]} for config in given]
    assert planned == [config for place, config in enumerate(normal) if config not in normal[:place]]
    assert not any(config.get("loader.num_workers") == 0 and "loader.prefetch_factor" in config for config in planned)
    assert [config["settings"] for config in make_plan("train.py", planned).configs] == planned


@quick
@given(configs, configs)
def test_more_configs_keep_the_ids_of_the_earlier_ones(first, more):
    before, after = make_plan("train.py", first).configs, make_plan("train.py", first + more).configs
    assert after[: len(before)] == before


@quick
@given(configs)
def test_a_plan_survives_json(given):
    plan = make_plan("train.py", given, args=["é"], steps=9, repeats=2)
    again = Plan.from_json(json.loads(json.dumps(plan.to_json())))
    assert again == plan and describe(again) == describe(plan)


def test_the_seed_alone_decides_the_order():
    def order(seed):
        plan = make_plan("train.py", [{"args.n": number} for number in range(9)], repeats=2, seed=seed)
        return [trial.config for trial in plan.trials]

    assert order(1) == order(1) != order(2)
    assert order(1)[:9] != order(1)[9:]


def test_the_description_shows_normal_values_and_what_was_left_out():
    given = [{"loader.num_workers": 0, "loader.prefetch_factor": n, "network.bandwidth": "125MB/s"} for n in (2, 4)]
    text = describe(make_plan("train.py", [*given, {**given[0], "loader.num_workers": 2}], args=["a b"], repeats=3))
    assert "2 configs x 3 repeats = 6 trials" in text and "train.py 'a b'" in text and "network.bandwidth=1Gbit" in text
    assert "loader.prefetch_factor is left out where loader.num_workers is 0" in text
    assert "3 combinations give 2 configs" in text
