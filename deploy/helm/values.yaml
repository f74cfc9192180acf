image:
  # Required. No image is published: build it, and push it to your registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: ""

# Required: the text of shf's config, as from `--set-file config=shf.conf`. It is stored in a ConfigMap, so refer to
# secrets as ${VARIABLE} or by file. The chart sets admin.listen, and admin.token if $ADMIN_TOKEN is set.
config: ""
adminPort: 8686

# Names of existing Secrets. Each key becomes an environment variable.
envSecrets: []
# Names of existing Secrets. Each key becomes the file /run/secrets/NAME/KEY.
mountedSecrets: []
# Further variables, as in a container's `env`.
env: []

# Ignored if keda.enabled is true.
replicaCount: 2
# Must be longer than the config's shutdown-grace (20s).
terminationGracePeriodSeconds: 30
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# For the Prometheus Operator. `labels` are those by which your Prometheus selects the object.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
# The alerts, restricted to this release. Requires serviceMonitor.enabled.
prometheusRule:
  enabled: false
  labels: {}

keda:
  enabled: false
  minReplicaCount: 2
  maxReplicaCount: 10
  # The default trigger queries the backlog. It requires serviceMonitor.enabled.
  backlog:
    prometheusUrl: ""
    messagesPerReplica: 1000
    # The names of the subscriptions to count. The default is all of them.
    subscriptions: []
  # KEDA triggers that replace the default one.
  triggers: []

podLabels: {}
podAnnotations: {}

# Copied to the pod's spec.
affinity: {}
imagePullSecrets: []
nodeSelector: {}
priorityClassName: ""
serviceAccountName: ""
tolerations: []
topologySpreadConstraints: []
