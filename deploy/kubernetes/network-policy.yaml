# Only kvrelay's own pods reach Redis and the workers' ZeroMQ port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvrelay
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvrelay
      ports:
        - port: 5555
        - port: 6379
    # The gateway's API, and every role's probes and metrics.
    - ports:
        - port: 8000
