apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: coppice
resources:
  - namespace.yaml
  - nodes.yaml
  - gateways.yaml
  - network-policy.yaml
images:
  # Add newName for the registry that you pushed the image to.
  - name: coppice
    newTag: 0.1.0
