# Serves on machines of your own: fill in the next three values, then `ray up cluster/local.yaml`.
# The model is set in serve.yaml. docs/cluster.md lists what each machine needs, and the ports.
provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESSES]
auth:
  ssh_user: SSH_USER
  ssh_private_key: ~/.ssh/moeray  # Ray copies it to the head, so use it for nothing else

cluster_name: moeray
auth_mode: token

# Run `ray up` in the checkout's root. Only these parts are listed, as Ray reads every mounted file.
file_mounts:
  ~/.moeray/source/cluster: cluster
  ~/.moeray/source/expert_actors: expert_actors
  ~/.moeray/source/moeray: moeray
  ~/.moeray/source/router_service: router_service
  ~/.moeray/source/constraints.txt: constraints.txt
  ~/.moeray/source/pyproject.toml: pyproject.toml
  ~/.moeray/source/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  - bash ~/.moeray/source/cluster/node.sh install
head_setup_commands: []
head_start_ray_commands:
  # Version 2 of the autoscaler counts this head among the workers, and starts one too few.
  - RAY_enable_autoscaler_v2=0 bash ~/.moeray/source/cluster/node.sh head
worker_start_ray_commands:
  - bash ~/.moeray/source/cluster/node.sh worker
