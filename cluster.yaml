# A Ray cluster on your own Linux machines. Fill in the four YOUR_ values, then, from this folder:
#
#   ray up cluster.yaml
#   stallscope doctor --cluster cluster.yaml
#   stallscope sweep my-sweep.yaml --cluster cluster.yaml
#   ray down cluster.yaml
#
# Each machine needs sshd, rsync, and the same version of Python (3.11 or later) with venv. See docs/clusters.md.
cluster_name: stallscope

provider:
  type: local
  head_ip: YOUR_HEAD_ADDRESS
  worker_ips: [YOUR_WORKER_ADDRESS]  # all the other machines; the head runs trials too
  # external_head_ip: 203.0.113.7    # where this machine reaches the head, if not at head_ip

auth:
  ssh_user: YOUR_SSH_USER
  ssh_private_key: ~/.ssh/YOUR_KEY  # Ray copies it to the head, which starts the workers: use one made for the cluster

auth_mode: token  # `ray up` creates ~/.ray/auth_token and copies it to every node

file_mounts:
  ~/stallscope-src/pyproject.toml: pyproject.toml
  ~/stallscope-src/README.md: README.md
  ~/stallscope-src/LICENSE: LICENSE
  ~/stallscope-src/stallscope: stallscope
  ~/stallscope-src/analysis: analysis
  ~/stallscope-src/orchestrator: orchestrator
  ~/stallscope-src/tracer: tracer
  ~/stallscope-src/workloads: workloads
rsync_exclude: [__pycache__]

# These leave `ray` and `python` on the PATH of a login shell. Add what your training script imports.
setup_commands:
  - test -x ~/stallscope-env/bin/pip || python3 -m venv ~/stallscope-env
  - ~/stallscope-env/bin/pip install --quiet torch==2.13.0 'ray[default]==2.61.0' ~/stallscope-src
  - grep -qs stallscope-env ~/.bashrc || echo 'export PATH="$HOME/stallscope-env/bin:$PATH"' >> ~/.bashrc

# With Ray's default autoscaler (version 2), the workers of this provider never join.
# The dashboard stays on the head's loopback: stallscope reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536 2>/dev/null;
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536 2>/dev/null;
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --address=$RAY_HEAD_IP:6379
