# A guest's packets leave with the address of its node's pod, so no policy can tell the two apart.
# The node's own firewall keeps guests in. This keeps other pods out: only Coppice's own, and those
# in namespaces labelled for Prometheus, reach a node.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coppice-node
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: coppice
      app.kubernetes.io/component: node
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coppice}
        - namespaceSelector:
            matchLabels: {coppice/metrics: "true"}
      ports:
        - {port: https}
