# Free machines, for the models of `muster models add`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: muster-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 10 # for the controller to place models on a new one
  selector:
    matchLabels: {app: muster-worker}
  template:
    metadata:
      labels: {app: muster-worker}
    spec:
      # SIGTERM drains it: replies move to another worker, or finish here.
      terminationGracePeriodSeconds: 600
      containers:
        - name: worker
          image: muster-worker-cpu
          args: [launch-worker, --controller-address, "http://muster-controller:8000", --ready-file, /tmp/ready]
          env:
            - {name: MUSTER_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: MUSTER_JOIN_TOKEN, valueFrom: {secretKeyRef: {name: muster, key: join-token}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: muster, key: hf-token, optional: true}}}
          # It needs no liveness probe: launch-worker restarts a model that has crashed or is stuck.
          readinessProbe: {exec: {command: [test, -e, /tmp/ready]}, periodSeconds: 2, failureThreshold: 1}
          resources: # it takes its threads, and the memory that it offers, from these limits
            requests: {cpu: "4", memory: 16Gi}
            limits: {cpu: "4", memory: 16Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
