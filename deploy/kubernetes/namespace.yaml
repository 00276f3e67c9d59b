apiVersion: v1
kind: Namespace
metadata:
  name: coppice
  labels:
    pod-security.kubernetes.io/enforce: privileged
