"""Print the ranks that are most often the last to reach a step's collectives, in each trial.

python examples/slow_ranks.py RUN
"""

import argparse
from pathlib import Path

import stallscope

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", type=Path)
parser.add_argument("--top", type=int, default=3, help="ranks to show for each trial")
args = parser.parse_args()

steps = stallscope.load(args.run).steps.query("not warmup and comm_ms > 0").reset_index(drop=True)
if steps.empty:
    raise SystemExit("No rank waited in a collective in this run.")

# The last rank is the one that waits least.
steps["last"] = steps["comm_ms"] == steps.groupby(["trial", "step"], observed=True)["comm_ms"].transform("min")
ranks = steps.groupby(["trial", "rank"], observed=True)[["last", "data_ms", "forward_ms", "backward_ms"]].mean()
worst = ranks.sort_values(["trial", "last"], ascending=[True, False]).groupby("trial", observed=True).head(args.top)
print(worst.rename(columns={"last": "share_last"}).round(2).to_string())
