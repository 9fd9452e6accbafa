# Serves on EC2: fill in the image, then `ray up cluster/aws.yaml`. The model is set in serve.yaml.
# The head's role cannot look up the image for the workers, so it must be given. To find it, run:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Ray makes a security group that admits SSH, and anything between the cluster's own nodes.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # so that `ray down` leaves no disks to pay for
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
      InstanceType: g6.2xlarge  # one L4, with 24 GB
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}  # in GiB; every node keeps the whole checkpoint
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
  - bash ~/.moeray/source/cluster/node.sh install aws
head_setup_commands: []
head_start_ray_commands:
  - bash ~/.moeray/source/cluster/node.sh head
worker_start_ray_commands:
  - bash ~/.moeray/source/cluster/node.sh worker
