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
            - {name: COPPICE_LISTEN, value: "127.0.0.1:8000"}
            - {name: COPPICE_TLS_LISTEN, value: "0.0.0.0:8443"}
            - {name: COPPICE_TLS_CERT, value: /etc/coppice/tls/tls.crt}
            - {name: COPPICE_TLS_KEY, value: /etc/coppice/tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /etc/coppice/tls, readOnly: true}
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
            - {name: https, containerPort: 8443}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          readinessProbe:
            httpGet: {path: /ready, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Connections keep arriving until every host has heard that the pod is ending.
            preStop:
              exec:
                command: [sleep, "10"]
      volumes:
        - name: tls
          secret: {secretName: coppice-tls}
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
    - {name: https, port: 443, targetPort: https}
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
