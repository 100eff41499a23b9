"""Print a Markdown table of several runs against the first, such as those of a week's nightly builds.

python examples/history.py FIRST_RUN LATER_RUN...
"""

import argparse
from pathlib import Path

import stallscope

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("first", type=Path)
parser.add_argument("later", type=Path, nargs="+")
args = parser.parse_args()

first = stallscope.load(args.first)
print("| Run | Step (ms) | Change | Beyond noise | Mostly in |\n| --- | --: | --: | --- | --- |")
for path in args.later:
    compared = first.compare(path)
    cause = max(compared["delta_ms"], key=lambda name: abs(compared["delta_ms"][name] or 0))
    real = {True: "yes", False: "no", None: "too few repeats"}[compared["significant"]]
    cells = [path.name, f"{compared['step_ms']['new']:.1f}", f"{compared['slowdown']:+.0%}", real]
    print("|", " | ".join([*cells, "" if real == "no" else cause]), "|")
