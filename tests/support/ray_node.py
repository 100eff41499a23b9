"""One Ray node on loopback: a head, or a worker of the head whose address is given. NODE_OPTIONS has more."""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

address = sys.argv[1] if sys.argv[1:] else None
Node.start_api_server = lambda *_, **__: None
params = RayParams(
    gcs_address=address,
    num_cpus=1,
    object_store_memory=80 << 20,
    min_worker_port=0,
    max_worker_port=0,
    node_manager_port=0,
    dashboard_agent_listen_port=None,
    include_dashboard=False,
    include_log_monitor=False,
    no_monitor=True,
    **json.loads(os.environ["NODE_OPTIONS"]),
)
node = Node(params, head=address is None)
print(node.gcs_address, flush=True)
signal.pause()
