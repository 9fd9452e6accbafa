#!/usr/bin/env bash
# What the launcher files run on each machine.
#   install [EXTRA]  make ~/.moeray/venv, with this checkout in it
#   head, worker     start Ray; the head also deploys moeray, and returns once it serves
#   monitor          start Prometheus and Grafana beside the server on this machine
set -euo pipefail
cluster=$(cd "$(dirname "$0")" && pwd)
state=~/.moeray
compose=(docker compose --file "$cluster/monitoring/compose.yaml")
export PATH=$state/venv/bin:$PATH

# Prints a secret, which it makes the first time.
secret() {
  umask 077
  mkdir -p "$state"
  [[ -s $state/$1 ]] || python3 -c 'import secrets; print(secrets.token_hex(24))' >"$state/$1"
  cat "$state/$1"
}

install() {
  [[ -x $state/venv/bin/pip ]] || python3 -m venv "$state/venv"
  rm -rf "$cluster/../build"
  pip install --quiet --constraint "$cluster/../constraints.txt" "$cluster/..${1:+[$1]}"
  # `ray down` and `ray exec` run their commands in an interactive shell.
  local line='export PATH=~/.moeray/venv/bin:$PATH'
  grep -qsxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
}

start_ray() {
  export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_worker_niceness=0
  export RAY_gcs_rpc_server_reconnect_timeout_s=20  # `ray down` leaves workers to end by themselves
  export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
  # Ray never starts by itself, and gRPC ignores the proxy that the hub's downloads may need.
  export RAY_ENABLE_AUTO_CONNECT=0 grpc_proxy=
  # The launcher copies this file to every node. A command or a runtime_env would be logged.
  if [[ -s $cluster/hf_token ]]; then
    chmod 600 "$cluster/hf_token"
    export HF_TOKEN_PATH=$cluster/hf_token
  fi
  umask 077  # HAProxy would let any user of the machine at its admin socket
  ulimit -n "$(ulimit -Hn)"
  local address
  read -r _ _ address _ <<<"$SSH_CONNECTION"  # the one by which the launcher reaches this machine
  setsid ray start --node-ip-address "$address" "$@" &
  wait "$((session = $!))"
}

when_ray_ends() {
  local raylet
  raylet=$(pgrep --newest --uid "$UID" --exact raylet)
  setsid --fork bash -c 'tail --pid "$0" -f /dev/null; "$@"' "$raylet" "$@" &>/dev/null </dev/null
}

monitor() {
  GRAFANA_PASSWORD=$(secret grafana_password)
  export GRAFANA_PASSWORD
  [[ -v MOERAY_API_KEY || ! -s $state/api_key ]] || export MOERAY_API_KEY=$(<"$state/api_key")
  "${compose[@]}" up --detach || return
  echo "Grafana is on 127.0.0.1:3000, for the user admin and the password in $state/grafana_password."
}

case ${1-} in
  install) install "${2-}" ;;
  monitor) monitor ;;
  worker)
    ray stop --force
    start_ray --address "$RAY_HEAD_IP:6379"
    # A raylet that has lost its head exits, but leaves its agents running.
    when_ray_ends bash -c 'kill -KILL $(pgrep --session "$0")' "$session"
    ;;
  head)
    ray stop
    # Or the autoscaler would take the workers of the last run to be running still.
    rm -f "${RAY_TMPDIR:-/tmp}"/ray/cluster-*.state
    MOERAY_API_KEY=$(secret api_key) MOERAY_ADMIN_KEY=$(secret admin_key)
    export MOERAY_API_KEY MOERAY_ADMIN_KEY
    start_ray --head --port 6379 --autoscaling-config ~/ray_bootstrap_config.yaml
    no_proxy='*' serve deploy "$cluster/serve.yaml"
    python "$cluster/await_serving.py"
    if docker info &>/dev/null && monitor; then
      when_ray_ends "${compose[@]}" down
    else
      echo "Prometheus and Grafana have not started. They need Docker, with Compose, on the head."
    fi
    echo "moeray is serving. Its keys are on the head, in $state/api_key and $state/admin_key."
    ;;
  *) echo "Usage: $0 install|head|worker|monitor" >&2 && exit 2 ;;
esac
