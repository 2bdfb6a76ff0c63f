# A controller, two gateways and two CPU machines. They need the Secret `muster`: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: muster
resources: [controller.yaml, gateway.yaml, worker.yaml]
images: # where you have pushed them
  - {name: muster-controller, newName: registry.example.com/muster-controller, newTag: 0.1.0}
  - {name: muster-worker-cpu, newName: registry.example.com/muster-worker-cpu, newTag: 0.1.0}
patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}
