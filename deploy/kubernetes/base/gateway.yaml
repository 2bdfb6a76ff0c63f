# Callers use this Service. It goes on serving while the controller restarts.
apiVersion: v1
kind: Service
metadata:
  name: muster-api
spec:
  selector: {app: muster-gateway}
  ports: [{name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: muster-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: muster-gateway}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: muster-gateway
spec:
  replicas: 2
  minReadySeconds: 5 # for the workers to dial a new one
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: muster-gateway}
  template:
    metadata:
      labels: {app: muster-gateway}
    spec:
      terminationGracePeriodSeconds: 35 # the pause below, and 25 s for open requests
      containers:
        - name: gateway
          image: muster-controller
          args: [launch-gateway, --controller-address, "http://muster-controller:8000"]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: MUSTER_ADVERTISE_ADDRESS, value: "http://$(POD_IP):8000"}
            - {name: MUSTER_ADMIN_KEY, valueFrom: {secretKeyRef: {name: muster, key: admin-key}}}
          ports: [{name: http, containerPort: 8000}]
          # It answers nothing until a controller has told it the keys.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 300}
          # Not /ready: a model on demand has no worker until a request has reached a gateway.
          readinessProbe: {httpGet: {path: /health, port: http}, initialDelaySeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # until the Service has stopped sending requests
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
