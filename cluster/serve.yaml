# The model and its settings, for `ray up` and `serve deploy`. docs/cluster.md explains them.
# The keys come from MOERAY_API_KEY and MOERAY_ADMIN_KEY in the head's environment at `ray start`.
applications:
  - name: moeray
    import_path: router_service.launch.serve_config:build
    args:  # `routers`, `nodes`, and any setting of `moeray serve` except addresses and keys
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      routers: 2  # each needs a node, and has its own KV cache and non-expert weights
      expert-replicas: 2  # doubles the experts' memory, so that losing a node needs no reload

proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}
grpc_options:
  port: 9000
  grpc_servicer_functions:
    - router_service.api.servicers.add_services
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
logging_config: {log_level: WARNING, enable_access_log: false}

controller_options:
  runtime_env:
    env_vars:  # the proxy and the routers inherit these
      grpc_proxy: ""
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "134217728"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"  # a busy head is slow to start its proxy
      RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 1s
      # HAProxy restarts when a router comes or goes, and would cut other streams two minutes later.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
