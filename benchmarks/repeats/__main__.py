"""python -m benchmarks.repeats [DIR]

Runs two sweeps of real trials once, and keeps them in DIR. Then it lets the rule of `repeats: auto` decide many times,
each time on rounds that are drawn from those at random, with the time that the trials really took.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np

import stallscope
from stallscope.analysis.comparison import statistics
from stallscope.orchestrator.run.driver import Driver
from stallscope.orchestrator.run.rounds import Contest
from stallscope.orchestrator.sweep.plan import make_plan

JOB = Path(__file__).with_name("job.py")
STEPS, PRODUCTS, DRAWS, TIME_LIMIT_S = 20, 200, 500, 180
SWEEPS = {"pairs": ([1, 1, 1.055], 60), "many": ([1 + 0.05 * rank for rank in range(24)], 8)}  # work, and rounds


def record(folder: Path) -> None:
    with Driver() as driver:
        for name, (works, rounds) in SWEEPS.items():
            if not (folder / f"{name}.json").exists():
                configs = [{"args.id": n, "args.products": round(PRODUCTS * work)} for n, work in enumerate(works)]
                configs = [config | {"ranks_per_node": 2} for config in configs]
                driver.run(make_plan(JOB, configs[:1], steps=STEPS, workdir=JOB.parent), folder / f"{name}-start")
                began = time.monotonic()
                driver.run(make_plan(JOB, configs, steps=STEPS, repeats=rounds, workdir=JOB.parent), folder / name)
                trial_s = (time.monotonic() - began) / len(works) / rounds
                times = stallscope.load(folder / name).trials.pivot(index="repeat", columns="config", values="step_ms")
                (folder / f"{name}.json").write_text(json.dumps([trial_s, times.to_numpy().tolist()]))


def decided(rounds: Iterator[np.ndarray], configs: int, most_trials: float) -> tuple[Contest, list[dict[int, float]]]:
    """The contest at its end, and each config's times by round."""
    contest = Contest(make_plan(JOB, [{"args.id": n} for n in range(configs)], repeats="auto"))
    times: list[dict[int, float]] = [{} for _ in range(configs)]
    for number, row in enumerate(rounds):
        if not contest.open or sum(map(len, times)) + len(contest.open) > most_trials:
            break
        for config in contest.open:
            times[int(config[1:])][number] = row[int(config[1:])]
        paces = {config: {"step_ns": row[int(config[1:])], "samples": 1} for config in contest.open}
        contest.judge([{"config": config, "repeat": number, "pace": pace} for config, pace in paces.items()])
    return contest, times


def drawn(pool: np.ndarray, generator: random.Random, exchangeable: bool = False) -> Iterator[np.ndarray]:
    while True:
        yield generator.choice(pool)[:: generator.choice((1, -1)) if exchangeable else 1]


def pairs(trial_s: float, pool: np.ndarray) -> dict[str, bool]:
    generator, logs = random.Random(0), np.log(pool)
    noise, measured = (logs[:, 1] - logs[:, 0]).std(), np.expm1((logs[:, 2] - logs[:, :2].mean(axis=1)).mean())
    print(f"a trial takes {trial_s:.2f} s, and the ratio of two identical ones varies by {noise:.1%}")
    slowed = pool[:, [0, 2]] * [1, 1.05 / np.exp((logs[:, 2] - logs[:, 0]).mean())]

    def outcomes(columns: np.ndarray, exchangeable: bool) -> tuple[list[statistics.Change], float]:
        ends = [decided(drawn(columns, generator, exchangeable), 2, TIME_LIMIT_S / trial_s)[1] for _ in range(DRAWS)]
        return [statistics.paired_change(*times) for times in ends], trial_s * fmean(2 * len(each[0]) for each in ends)

    (same, _), (slower, seconds) = outcomes(pool[:, :2], True), outcomes(slowed, False)
    false, found = fmean(bool(each.significant) for each in same), fmean(each.bounds[0] > 1 for each in slower)
    return {
        f"identical configs are called different in {false:.1%} (target 5%)": false <= 0.05,
        f"a slowdown of {measured:.1%}, scaled to 5%, is found in {found:.1%}, after {seconds:.0f} s on average "
        f"(target 80% in {TIME_LIMIT_S} s)": found >= 0.8,
    }


def many(_: float, pool: np.ndarray) -> dict[str, bool]:
    """Equal repeats need enough rounds for Student's paired interval to set the best apart, in 80% of the draws."""
    generator = random.Random(0)
    pool = np.roll(pool, 12, axis=1)  # a baseline from the middle
    best, draws = int(np.log(pool).mean(axis=0).argmin()), DRAWS // 5
    ends = [decided(drawn(pool, generator), 24, 5000) for _ in range(draws)]
    right = fmean(contest.leader == f"c{best:02d}" for contest, _ in ends)
    trials = fmean(sum(map(len, times)) for _, times in ends)

    def sets_apart(rounds: int) -> bool:
        logs = np.log(generator.choices(pool, k=rounds))
        behind = np.delete(logs - logs[:, [best]], best, axis=1)
        return bool((behind.mean(0) > statistics.critical(rounds - 1) * behind.std(0, ddof=1) / rounds**0.5).all())

    equal = 24 * next((n for n in range(3, 208) if fmean(sets_apart(n) for _ in range(draws)) >= 0.8), 208)
    text = f"the best of 24 is picked in {right:.0%}, with {trials:.0f} trials against {equal} (target a third)"
    return {text: right >= 0.8 and 3 * trials <= equal}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()
        record(folder)
        targets: dict[str, bool] = {}
        for part in (pairs, many):
            trial_s, pool = json.loads((folder / f"{part.__name__}.json").read_text())
            targets |= part(trial_s, np.array(pool))
    for text, met in targets.items():
        print("met   " if met else "MISSED", text)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
