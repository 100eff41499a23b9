"""Stands in for `python SCRIPT` where a script starts a rank with `subprocess`."""

import pickle
import sys
from functools import partial
from pathlib import Path

from .. import script
from .child import arrive

if __name__ == "__main__":
    handover = Path(sys.argv[1])
    lineage = pickle.loads(handover.read_bytes())
    handover.unlink()
    arrive(lineage).run(partial(script.run_as_main, lineage.spec))
