# An example that was not run on a cluster. The image is the one that the Dockerfile here builds,
# with `ray[default]` added for KubeRay's job API.
# Ray runs the job on the GPU pod and sets RAY_ADDRESS for it. So the flusher actor joins this
# cluster, in the engine's own pod, and no private Ray is started.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvtier
spec:
  entrypoint: >-
    vllm serve Qwen/Qwen3-8B --kv-transfer-config
    '{"kv_connector": "KVTierConnector", "kv_role": "kv_both", "kv_connector_extra_config":
    {"host_size": "64GiB", "disk_path": "/kv/store", "disk_size": "450GiB"}}'
  entrypointNumGpus: 1
  rayClusterSpec:
    # Ray 2.61 starts only with a token. KubeRay 1.6 makes one, and gives it to every container.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: kvtier:local
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: engines
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        # Without a pool, no KV goes through Ray's object store, which would take 30% of the pod's
        # memory.
        rayStartParams: {object-store-memory: "268435456"}
        template:
          metadata:
            labels: {app: kvtier}
          spec:
            terminationGracePeriodSeconds: 90
            securityContext:
              runAsNonRoot: true
              runAsUser: 10001
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
            containers:
              - name: engine
                image: kvtier:local
                lifecycle:
                  preStop:
                    exec: {command: [kvtier, drain, --timeout=60]}
                resources:
                  limits: {nvidia.com/gpu: 1, cpu: 8, memory: 96Gi}
                volumeMounts:
                  - {name: kv, mountPath: /kv}
            volumes:
              - name: kv
                persistentVolumeClaim: {claimName: kvtier}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvtier
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 500Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvtier
spec:
  selector: {app: kvtier}
  ports:
    - {name: http, port: 8000}
