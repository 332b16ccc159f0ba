apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-prefill
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/component: prefill
    spec:
      containers:
        - name: kvrelay
          command: [kvrelay, prefill, $(MODEL)]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kvrelay-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvrelay-prefill}
  minReplicas: 1
  maxReplicas: 8
  behavior:
    scaleDown: # a worker takes its cache with it
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
  metrics:
    - type: External
      external:
        metric: {name: kvrelay_queued_prompt_tokens}
        target: {type: AverageValue, averageValue: "16000"}
