# An example that was not run on a cluster. The image is the one that the Dockerfile here builds.
# A StatefulSet gives a replacement pod the same volume, so it starts warm, and a new pod starts
# warm from the bucket. Give the service account access to the bucket, and make the keys first:
#   kvtier key remote.key && kvtier key events.key
#   kubectl create secret generic kvtier-keys --from-file=remote.key --from-file=events.key
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvtier
spec:
  serviceName: kvtier
  replicas: 3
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
              {"host_size": "64GiB", "disk_path": "/kv/store", "disk_size": "450GiB",
              "remote_url": "s3://my-bucket/kv", "remote_size": "4TiB",
              "remote_key_file": "/keys/remote.key",
              "events_endpoint": "tcp://*:5557", "events_key_file": "/keys/events.key"}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
          lifecycle:
            preStop:
              exec: {command: [kvtier, drain, --stopping, --timeout=60]}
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
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: keys, secret: {secretName: kvtier-keys, defaultMode: 0440}}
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
    - {name: events, port: 5557}
---
# Clients call this router. It finds the engines by the name of the headless Service above.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvtier-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: kvtier-router}
  template:
    metadata:
      labels: {app: kvtier-router}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: router
          image: kvtier:local
          command:
            - python3
            - /opt/router.py
            - --host=0.0.0.0
            - --key-file=/keys/events.key
            - --service
            - kvtier
            - "8000"
            - "5557"
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: kvtier-keys
            defaultMode: 0440
            items: [{key: events.key, path: events.key}]
---
apiVersion: v1
kind: Service
metadata:
  name: kvtier-router
spec:
  selector: {app: kvtier-router}
  ports:
    - {name: http, port: 8000}
