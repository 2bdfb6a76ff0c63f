apiVersion: v1
kind: Service
metadata:
  name: muster-controller
spec:
  selector: {app: muster-controller}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-controller
spec:
  serviceName: muster-controller
  replicas: 1 # more need Redis, and an address each
  selector:
    matchLabels: {app: muster-controller}
  template:
    metadata:
      labels: {app: muster-controller}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: controller
          image: muster-controller
          args: [launch-controller, --advertise-address, "http://muster-controller:8000"]
          env:
            - {name: MUSTER_JOIN_TOKEN, valueFrom: {secretKeyRef: {name: muster, key: join-token}}}
            - {name: MUSTER_ADMIN_KEY, valueFrom: {secretKeyRef: {name: muster, key: admin-key}}}
            - {name: MUSTER_API_KEYS, valueFrom: {secretKeyRef: {name: muster, key: api-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: muster, key: hf-token, optional: true}}}
          ports: [{name: http, containerPort: 8000}]
          # Not /ready: that needs a worker, and workers join through this Service.
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, initialDelaySeconds: 20, timeoutSeconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi} # keys and usage, and any model that it downloads for machines without internet
