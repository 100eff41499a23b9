"""Write a run's budgets and findings as CSV files, and print where the time of each config goes.

python examples/summarise.py RUN OUT_DIR
"""

import argparse
from pathlib import Path

import stallscope

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", type=Path)
parser.add_argument("out", type=Path)
args = parser.parse_args()

run = stallscope.load(args.run)
shares = run.budgets.dropna(subset="share").pivot(index="config", columns="cause", values="share")
notable = shares.loc[:, shares.max() >= 0.03]
table = run.configs.set_index("config")[["step_ms", "verdict"]].join(notable.map("{:.0%}".format))
print(table.round(1).to_string())

args.out.mkdir(parents=True, exist_ok=True)
run.budgets.to_csv(args.out / "budgets.csv", index=False)
run.findings[["config", "kind", "cause", "at_stake_ms", "rank"]].to_csv(args.out / "findings.csv", index=False)
