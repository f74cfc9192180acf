# The chart's values for kubernetes.yaml, and a starting point for your own.
image:
  repository: registry.example.com/shf
envSecrets: [shf]
config: |
  forwarder {
    nats.url = "nats://nats:4222"
    subscriptions = [{ subject = orders, endpoint = "http://orders:8080/hook" }]
  }
