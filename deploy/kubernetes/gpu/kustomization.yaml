# The same, with an NVIDIA GPU for each machine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: muster-worker-cuda, newName: registry.example.com/muster-worker-cuda, newTag: 0.1.0}
patches:
  - path: worker.yaml
