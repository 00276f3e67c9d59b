# GKE admits pods of a critical class only into a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: coppice-nodes
spec:
  hard: {pods: "5000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: coppice-node
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coppice
      app.kubernetes.io/component: node
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
      # Two nodes cannot share a data folder.
      maxSurge: 0
  template:
    metadata:
      labels: *labels
      annotations:
        # Autoscalers take a host with only DaemonSets' pods for empty. Karpenter heeds the first.
        # The cluster autoscaler heeds only an annotation on the host (docs/deployment.md), and the
        # second makes it drain the node before it removes a host that lacks that one.
        karpenter.sh/do-not-disrupt: "true"
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
    spec:
      nodeSelector:
        coppice/node: "true"
      tolerations:
        - {key: coppice/node, operator: Exists}
      # Short of disk or memory, the kubelet evicts any pod that is not critical, with no drain.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # The Service would add variables that start with COPPICE_.
      enableServiceLinks: false
      # The time that a drain has.
      terminationGracePeriodSeconds: 900
      initContainers:
        - name: setup
          image: coppice:0.1.0
          args: [setup]
          envFrom: &settings
            - secretRef: {name: coppice}
          env: &env
            # Named one by one, so that a pod does not start without them.
            - name: COPPICE_API_KEY
              valueFrom: {secretKeyRef: {name: coppice, key: COPPICE_API_KEY}}
            - name: COPPICE_CATALOG
              valueFrom: {secretKeyRef: {name: coppice, key: COPPICE_CATALOG}}
            - name: COPPICE_STORE
              valueFrom: {secretKeyRef: {name: coppice, key: COPPICE_STORE}}
            - name: COPPICE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: COPPICE_ADVERTISE
              value: https://$(POD_IP)
            # The others know a node's own certificate from the catalog, so it needs no CA.
            - {name: COPPICE_TLS_LISTEN, value: "0.0.0.0:443"}
            # Plain HTTP is only for the drain.
            - {name: COPPICE_LISTEN, value: "127.0.0.1:8000"}
            - {name: COPPICE_ENGINE, value: firecracker}
          securityContext:
            privileged: true
          volumeMounts: &mounts
            - {name: data, mountPath: /var/lib/coppice}
            - {name: dev, mountPath: /dev}
            - {name: udev, mountPath: /run/udev}
          # The default is in /dev, which is the host's.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: node
          image: coppice:0.1.0
          args: [serve]
          envFrom: *settings
          env: *env
          securityContext:
            privileged: true
          volumeMounts: *mounts
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: https, containerPort: 443}
          # For the node itself. COPPICE_MEMORY_LIMIT bounds its VMs.
          resources:
            requests: {cpu: "1", memory: 1Gi}
          startupProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since a restart of the container ends its VMs.
          livenessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, 'coppice drain "$COPPICE_NODE_NAME" --grace 14m || exec coppice drain']
      volumes:
        - name: data
          hostPath: {path: /var/lib/coppice, type: DirectoryOrCreate}
        # ublk devices appear after the container has started.
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # For the rule that keeps the host's udev from reading guests' disks.
        - name: udev
          hostPath: {path: /run/udev, type: DirectoryOrCreate}
