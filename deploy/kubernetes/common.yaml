# What the three roles' Deployments have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  progressDeadlineSeconds: 3600 # longer than an old pod's drain and a new one's start together
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Or a Service named kvrelay would inject KVRELAY_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 630 # longer than --drain-timeout-seconds and preStop together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: kvrelay
          image: kvrelay
          envFrom:
            - configMapRef:
                name: kvrelay
            - secretRef:
                name: kvrelay-env # for HF_TOKEN and KVRELAY_API_KEY
                optional: true
          ports:
            - name: http
              containerPort: 8000
          startupProbe: # half an hour, since a new pod downloads the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: secret
          secret:
            secretName: kvrelay-cluster
            defaultMode: 0440
