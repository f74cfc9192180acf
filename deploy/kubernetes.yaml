# Rendered from the chart in helm/ by scripts/render-manifests. In your copy, edit forwarder.conf and the image, then:
#
#     kubectl create secret generic shf --from-literal=ADMIN_TOKEN="$(openssl rand -hex 16)"
#     kubectl apply -f kubernetes.yaml
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shf
  labels:
    app.kubernetes.io/name: shf
spec:
  maxUnavailable: 1
  # No pod is ready during a broker outage, which would otherwise block every node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shf
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shf
  labels:
    app.kubernetes.io/name: shf
data:
  forwarder.conf: |
    forwarder {
      nats.url = "nats://nats:4222"
      subscriptions = [{ subject = orders, endpoint = "http://orders:8080/hook" }]
    }
  config.conf: |
    include required("forwarder.conf")
    forwarder.admin { listen = "0.0.0.0:8686", token = ${?ADMIN_TOKEN} }
---
apiVersion: v1
kind: Service
metadata:
  name: shf
  labels:
    app.kubernetes.io/name: shf
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # pods that cannot reach the broker must still be scraped
  selector:
    app.kubernetes.io/name: shf
  ports:
    - {name: admin, port: 8686, targetPort: admin}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shf
  labels:
    app.kubernetes.io/name: shf
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: shf
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shf
      annotations:
        prometheus.io/port: "8686"
        prometheus.io/scrape: "true"
    spec:
      # Longer than shutdown-grace, so that requests in flight can finish.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      containers:
        - name: shf
          image: "registry.example.com/shf:0.2.0"
          envFrom:
            - secretRef: {name: "shf"}
          ports:
            - {name: admin, containerPort: 8686}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          # Not /readyz: restarting shf does not fix an unreachable broker.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          # Blocks a rollout if the new pods cannot connect to the broker.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/shf, readOnly: true}
      volumes:
        - name: config
          configMap: {name: shf}
