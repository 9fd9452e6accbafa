# Serves on Compute Engine: fill in the project, then `ray up cluster/gcp.yaml`. The model is set in
# serve.yaml. It adds no firewall rule, and the default network admits none of the server's ports.
provider:
  type: gcp
  project_id: PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a  # the disk's type names it too
auth:
  ssh_user: ubuntu

cluster_name: moeray
auth_mode: token
max_workers: 4
head_node_type: head
available_node_types:
  head:
    resources: &resources {CPU: 8, GPU: 1}
    node_config: &machine
      machineType: g2-standard-8  # one L4, with 24 GB
      scheduling: {onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200  # every node keeps the whole checkpoint
            diskType: zones/us-central1-a/diskTypes/pd-balanced  # G2 refuses pd-standard
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  worker:
    min_workers: 1
    max_workers: 4
    resources: *resources
    node_config: *machine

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
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev gcc
  - bash ~/.moeray/source/cluster/node.sh install gcp
head_setup_commands:  # Prometheus and Grafana run in Docker, which the image may lack
  - docker compose version || sudo apt-get -o DPkg::Lock::Timeout=600 install -y docker.io docker-compose-v2
  # Joining the group `docker` would not reach the SSH connection that Ray keeps open.
  - sudo chown "$USER" /run/docker.sock
head_start_ray_commands:
  - bash ~/.moeray/source/cluster/node.sh head
worker_start_ray_commands:
  - bash ~/.moeray/source/cluster/node.sh worker
