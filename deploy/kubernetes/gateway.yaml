apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gateway
    spec:
      containers:
        - name: kvrelay
          command: [kvrelay, gateway, $(MODEL)]
          resources:
            requests: {cpu: "1", memory: 4Gi}
          lifecycle:
            preStop: # lets the Service stop sending requests before the drain refuses them
              exec:
                command: [sleep, "10"]
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-gateway
spec:
  selector:
    app.kubernetes.io/component: gateway
  ports:
    - name: http
      port: 8000
