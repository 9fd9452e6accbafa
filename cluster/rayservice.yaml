# For KubeRay 1.6 or later. Push the image from the Dockerfile, name it below, and make the keys:
#   kubectl create secret generic moeray-keys \
#     --from-literal=MOERAY_API_KEY=$(openssl rand -hex 24) \
#     --from-literal=MOERAY_ADMIN_KEY=$(openssl rand -hex 24)
# For a gated or private model, also:
#   printf %s "$HF_TOKEN" | kubectl create secret generic moeray-hub --from-file=HF_TOKEN=/dev/stdin
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: moeray
spec:
  rayClusterConfig:
    rayVersion: 2.61.0  # authOptions needs it; it is the version in constraints.txt
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image MOERAY_IMAGE
              envFrom:
                - secretRef: {name: moeray-keys}
                - &hub {secretRef: {name: moeray-hub, optional: true}}
              # The settings are here, so that a change starts a new cluster beside the old one.
              env:
                - {name: MOERAY_MODEL, value: ibm-granite/granite-3.1-1b-a400m-instruct}
                - {name: MOERAY_NODES, value: "3"}
                - {name: MOERAY_ROUTERS, value: "2"}
                - {name: MOERAY_EXPERT_REPLICAS, value: "2"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}  # Serve's service takes serve-*
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        # KubeRay calls a worker ready when it takes requests, which only those with a router do.
        # The others stay "0/1 Ready" and hold experts. A probe of our own would send them requests.
        template:
          spec:
            securityContext: {fsGroup: 1000}  # the image's user
            volumes:
              - name: cache  # every worker keeps the whole checkpoint, and its compiled kernels
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      resources:
                        requests: {storage: 200Gi}
            containers:
              - name: worker
                image: *image
                envFrom: [*hub]
                volumeMounts:
                  - {name: cache, mountPath: /home/moeray/.cache}
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
  serveConfigV2: |
    applications:
      - name: moeray
        import_path: router_service.launch.serve_config:build
    proxy_location: EveryNode  # KubeRay probes the workers' proxies
    http_options: {host: 0.0.0.0, port: 8000}
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - router_service.api.servicers.add_services
        - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
    logging_config: {log_level: WARNING, enable_access_log: false}
    controller_options:
      runtime_env:
        env_vars:
          grpc_proxy: ""
          RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
          RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "134217728"
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
          RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER: 1s
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
