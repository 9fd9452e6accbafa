# For `serve deploy`, and what the launcher files deploy. The keys come from MOERAY_API_KEY and
# MOERAY_ADMIN_KEY, as `ray start` had them on the head.
applications:
  - name: moeray
    import_path: router_service.launch.serve_config:build
    args:  # any setting of `moeray serve` but its addresses, and `routers` and `nodes`
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      routers: 2
      expert-replicas: 2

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
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"  # or a busy head fails to start its proxy in time
      RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 1s
      # HAProxy restarts when a router comes or goes, and would cut other streams two minutes later.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
