"""What we need from a file for `ray up`: how to reach the head, and how many nodes are due."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from stallscope.errors import InputError, StallscopeError

from ..compute.capacity import Prospects

PLACEHOLDER = "YOUR_"


@dataclass(frozen=True)
class Login:
    host: str
    user: str
    key: str | None
    proxy_command: str | None


def read(path: Path) -> dict[str, Any]:
    try:
        config = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read --cluster {path}: {error.strerror}. Give the file that `ray up` used.") from None
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(key), dict) for key in ("provider", "auth")):
        raise InputError(f"{path} is not a file for `ray up`: it needs provider and auth. See cluster.yaml.")
    needed = [("auth", "ssh_user"), ("provider", "type")] + [("provider", "head_ip")] * _lists_machines(config)
    for section, key in needed:
        value = config[section].get(key)
        if not value or PLACEHOLDER in str(value):
            raise InputError(f"{path}: {section}.{key} is {value or 'missing'}. Fill it in, then run `ray up {path}`.")
    return config


def _lists_machines(config: dict[str, Any]) -> bool:
    return config["provider"].get("type") == "local" and "coordinator_address" not in config["provider"]


def most_nodes(config: dict[str, Any]) -> int | None:
    """The size of a cluster of listed machines. A cloud's is open."""
    return 1 + len(config["provider"].get("worker_ips") or []) if _lists_machines(config) else None


def nodes_due(config: dict[str, Any]) -> int:
    """How many nodes, the head among them, come up without being asked for."""
    if (listed := most_nodes(config)) is not None:
        return min(listed, 1 + config.get("max_workers", listed))
    kinds = config.get("available_node_types", {}).values()
    return 1 + sum(kind.get("min_workers", 0) for kind in kinds)


def prospects(config: dict[str, Any]) -> Prospects:
    if _lists_machines(config):
        return Prospects(nodes_due(config), nodes_due(config))
    kinds = [kind for kind in config.get("available_node_types", {}).values() if kind.get("max_workers") != 0]
    most = 1 + config["max_workers"] if "max_workers" in config else None
    return Prospects(nodes_due(config), most, any(kind.get("resources", {}).get("GPU") for kind in kinds))


def check_size(path: Path, needed: int) -> None:
    if needed > (most := prospects(read(path)).most or needed):
        raise InputError(f"this needs {needed} nodes, and {path} allows {most}. Lower nodes, or add workers there.")


def head_login(path: Path, config: dict[str, Any]) -> Login:
    if _lists_machines(config):
        outer = not config["auth"].get("ssh_proxy_use_node_id") and config["provider"].get("external_head_ip")
        host = outer or config["provider"]["head_ip"]  # which is also the head's id
    else:
        host, config = _ask_provider(path, config)
    auth = config["auth"]
    key = auth.get("ssh_private_key")
    if key and not Path(key).expanduser().is_file():
        raise InputError(f"{path}: auth.ssh_private_key is {key}, which is not a file. Give the key of `ray up`.")
    return Login(str(host), str(auth["ssh_user"]), key and str(Path(key).expanduser()), auth.get("ssh_proxy_command"))


def _ask_provider(path: Path, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The head's address, and the config with the key pair that Ray made for it."""
    from ray.autoscaler import sdk

    try:
        with redirect_stdout(sys.stderr):
            config = sdk.bootstrap_config(config)
            if not config["auth"].get("ssh_proxy_use_node_id"):
                return sdk.get_head_node_ip(str(path)), config
            # Private: the SDK gives only the head's address.
            from ray.autoscaler._private.commands import _get_running_head_node

            return _get_running_head_node(config, str(path), None), config
    except Exception as error:  # each cloud's library has errors of its own
        raise StallscopeError(f"cannot find the head of {path}: {error}. Has `ray up {path}` finished?") from None
