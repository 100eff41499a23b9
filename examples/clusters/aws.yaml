# Two GPU machines on AWS. NOT LAUNCHED: this file has passed Ray's schema, but has never run on AWS.
#
# The machines cost money until `ray down`. Fill in the YOUR_ values, then, from the top of the repository:
#
#   pip install boto3
#   ray up examples/clusters/aws.yaml
#   stallscope sweep my-sweep.yaml --cluster examples/clusters/aws.yaml
#   ray down examples/clusters/aws.yaml
cluster_name: stallscope
max_workers: 1

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, so that all links are alike
  cache_stopped_nodes: false  # `ray down` terminates the machines and their disks: fetch your runs first

auth:
  ssh_user: ubuntu

auth_mode: token

# Both kinds are the same on-demand machine: the head runs trials too, and a spot machine can vanish in a sweep.
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: g5.2xlarge  # one A10G
      ImageId: YOUR_AMI  # an Ubuntu image with NVIDIA's driver and Python 3.11 or later
      # Without a group of your own, Ray makes one that opens SSH to the world. Allow all traffic between the
      # group's members, port 22 from your own address, and nothing else.
      SecurityGroupIds: [YOUR_SECURITY_GROUP]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      <<: *machine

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

setup_commands:
  - test -x ~/stallscope-env/bin/pip || python3 -m venv ~/stallscope-env
  - ~/stallscope-env/bin/pip install --quiet boto3 torch==2.13.0 'ray[default]==2.61.0' ~/stallscope-src
  - grep -qs stallscope-env ~/.bashrc || echo 'export PATH="$HOME/stallscope-env/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --address=$RAY_HEAD_IP:6379
