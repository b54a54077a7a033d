# An example that was not run on a cluster. The image is the one that the Dockerfile here builds.
# A StatefulSet gives a replacement pod the same volume, so it starts warm.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvtier
spec:
  serviceName: kvtier
  replicas: 1
  selector:
    matchLabels: {app: kvtier}
  template:
    metadata:
      labels: {app: kvtier}
    spec:
      terminationGracePeriodSeconds: 150 # For the drain, and then for vLLM's own stop.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        # Otherwise each mount would open the store's private files to the group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: vllm
          image: kvtier:local
          args:
            - Qwen/Qwen3-8B
            - --shutdown-timeout=60
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVTierConnector", "kv_role": "kv_both", "kv_connector_extra_config":
              {"host_size": "64GiB", "disk_path": "/kv/store", "disk_size": "450GiB"}}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop:
              exec: {command: [kvtier, drain, --timeout=60]}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits:
              nvidia.com/gpu: 1
              memory: 96Gi # host_size, and room for vLLM, the ledger and a private Ray.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kv, mountPath: /kv}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: kv
      spec:
        accessModes: [ReadWriteOnce]
        # Name a storageClassName that is backed by local NVMe.
        resources:
          requests: {storage: 500Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvtier
spec:
  clusterIP: None
  selector: {app: kvtier}
  ports:
    - {name: http, port: 8000}
