# The manifests, with QEMU as the engine.
resources:
  - ../../../deploy/kubernetes
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: coppice-node, namespace: coppice}
      spec:
        template:
          spec:
            initContainers: [{name: setup, env: [{name: COPPICE_ENGINE, value: qemu}]}]
            containers: [{name: node, env: [{name: COPPICE_ENGINE, value: qemu}]}]
