"""A report's entries as flat rows, for spreadsheets and data frames."""

from stallscope.schema import CAUSES

from ..attribution.startup import total
from .trials import PACE_KEYS, Entry


def setting_keys(report: Entry) -> list[str]:
    return list(dict.fromkeys(key for config in report["configs"] for key in config["settings"]))


def config_rows(report: Entry) -> list[Entry]:
    keys, best = setting_keys(report), (report["best"] or {}).get("config")
    rows = []
    for config in report["configs"]:
        low, high = config["intervals"]["step_ms"] or (None, None)
        difference = config["difference"] or {}
        rows.append(
            {
                "config": config["id"],
                **{key: config["settings"].get(key) for key in keys},
                "status": config["status"],
                "baseline": config["baseline"],
                "best": config["id"] == best,
                "repeats": config["repeats"],
                "failed": config["failed"],
                **_measures(config),
                "step_low_ms": low,
                "step_high_ms": high,
                "slowdown": difference.get("slowdown"),
                "significant": difference.get("significant"),
                **{f"delta_{cause}_ms": difference.get("delta_ms", {}).get(cause) for cause in CAUSES},
                "without_effect": " ".join(key for key, effect in config["effective"].items() if not effect["applied"]),
                "source": report["source"],
            }
        )
    return rows


def trial_rows(report: Entry) -> list[Entry]:
    keys = setting_keys(report)
    return [
        {
            "trial": trial["id"],
            "config": trial["config"],
            "repeat": trial["repeat"],
            **{key: trial["settings"].get(key) for key in keys},
            "status": trial["status"],
            **_measures(trial),
            "failure": (trial["failure"] or {}).get("message"),
        }
        for trial in report["trials"]
    ]


def _measures(entry: Entry) -> Entry:
    verdict = entry["verdict"]
    return {
        "ranks": entry["ranks"],
        "steps": entry["steps"],
        **{key: entry[key] for key in PACE_KEYS},
        **{f"{cause}_ms": entry["budget_ms"][cause] for cause in CAUSES},
        "startup_ms": total(entry["startup_ms"]),
        "host_peak_bytes": (entry["memory"] or {}).get("host_peak_bytes"),
        "verdict": verdict["cause"],
        "verdict_rank": verdict["rank"],
        "verdict_summary": verdict["summary"],
    }
