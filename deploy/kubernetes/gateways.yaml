apiVersion: apps/v1
kind: Deployment
metadata:
  name: coppice-gateway
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coppice
      app.kubernetes.io/component: gateway
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # The Service would add variables that start with COPPICE_.
      enableServiceLinks: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: gateway
          image: coppice:0.1.0
          args: [gateway]
          env:
            - name: COPPICE_CATALOG
              valueFrom: {secretKeyRef: {name: coppice, key: COPPICE_CATALOG}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Connections keep arriving until every host has heard that the pod is ending.
            preStop:
              exec:
                command: [sleep, "10"]
---
apiVersion: v1
kind: Service
metadata:
  name: coppice
spec:
  selector:
    app.kubernetes.io/name: coppice
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coppice-gateway
spec:
  maxUnavailable: 1
  # With no node up no gateway is ready, which must not hold up the hosts' maintenance.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: coppice
      app.kubernetes.io/component: gateway
