# Your own machines, over ssh. Fill in the addresses and the login, then from the checkout:
#   ray up cluster/ssh.yaml
# Every machine needs rsync and the same Python, 3.11 or newer, with venv.
cluster_name: headrace

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ray
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/headrace: .
rsync_exclude: ["**/.git", "**/.venv*", "**/runs", "**/build"]
rsync_filter: [.gitignore]

# Every list is set, because Ray's defaults would install a nightly build of Ray.
initialization_commands: []
setup_commands:
  # With an NVIDIA GPU on the head, make the extras [cluster,cuda].
  - python3 -m venv ~/headrace-venv && cd ~/headrace && ~/headrace-venv/bin/pip install -c constraints.txt ".[cluster]"
  - grep -q headrace-venv ~/.bashrc || echo 'export PATH="$HOME/headrace-venv/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The newer autoscaler leaves out some of the listed workers. docs/cluster.md explains the other settings.
  - >-
    RAY_enable_autoscaler_v2=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=4000 RAY_health_check_failure_threshold=4
    RAY_grpc_client_keepalive_timeout_ms=10000 RAY_free_objects_batch_size=1 RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # `ray down` stops only the head. With --block, all of a worker's processes end once it has lost the head.
  - setsid --fork ray start --block --address=$RAY_HEAD_IP:6379 < /dev/null > ~/ray-worker.log 2>&1; sleep 5
