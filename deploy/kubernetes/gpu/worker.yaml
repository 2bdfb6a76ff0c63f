apiVersion: apps/v1
kind: Deployment
metadata:
  name: muster-worker
  namespace: muster
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: muster-worker-cuda
          resources:
            requests: {memory: 32Gi, nvidia.com/gpu: 1}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # NCCL's ranks talk through it
