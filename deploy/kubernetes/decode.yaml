apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-decode
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/component: decode
    spec:
      containers:
        - name: kvrelay
          command: [kvrelay, decode, $(MODEL)]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kvrelay-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvrelay-decode}
  minReplicas: 2 # so that a stream always has somewhere to resume
  maxReplicas: 8
  behavior:
    scaleDown: # a worker takes its cache with it
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
  metrics:
    - type: Pods
      pods:
        metric: {name: kvrelay_pool_use_ratio}
        target: {type: AverageValue, averageValue: 700m}
    - type: External
      external:
        metric: {name: kvrelay_decode_queued_prompt_tokens}
        target: {type: AverageValue, averageValue: "4000"}
