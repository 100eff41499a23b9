"""How findings name the thread pools of native libraries, and how each is limited."""

from collections.abc import Mapping

from stallscope.schema import Settings
from stallscope.schema.observed import Observed, ThreadPools

from .places import place_of, short

_VARIABLES = {
    "OpenBLAS": "OPENBLAS_NUM_THREADS",
    "MKL": "MKL_NUM_THREADS",
    "BLIS": "BLIS_NUM_THREADS",
    "OpenMP": "OMP_NUM_THREADS",
}


def pool_names(pools: ThreadPools) -> str:
    """The threads do not say whose they are, so it is any of the libraries that has a pool."""
    return " or ".join(pools["libraries"]) or "a native library"


def limiting_advice(
    pools: ThreadPools, threads: int, calls_go: str, observed: Mapping[int, Observed]
) -> tuple[str, Settings]:
    """The next step, and the settings that try it. A variable that the script sets itself cannot be tried."""
    sites = {name: site for each in observed.values() for name, site in each.get("env_sites", {}).items()}
    steps: list[str] = []
    settings: Settings = {}
    for variable in (_VARIABLES[name] for name in pools["libraries"] if name in _VARIABLES):
        if place := place_of(sites.get(variable)):
            steps.append(f"Change {short(place)} to set {variable}={threads}.")
        else:
            steps.append(f"Set {variable}={threads} before the script starts.")
            settings[f"env.{variable}"] = str(threads)
    if "OpenCV" in pools["libraries"]:
        steps.append(f"Call cv2.setNumThreads({threads}) {calls_go}.")
    complete = len(settings) == len(steps)
    return " ".join(steps) or f"Limit that library to {threads} of them {calls_go}.", settings if complete else {}
