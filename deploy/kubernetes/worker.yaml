# What the prefill and decode Deployments have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy: # an old pod leaves first, so a rollout needs no spare GPU
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      containers:
        - name: kvrelay
          env:
            - name: KVRELAY_DEVICE # or a pod whose GPU does not work would serve on CPU
              value: cuda
            - name: KVRELAY_WEIGHT_VERSION # lets a new revision join beside the old
              value: $(KVRELAY_REVISION)
            - name: LD_LIBRARY_PATH # where GKE mounts the driver
              value: /usr/local/nvidia/lib64
          ports:
            - name: peer
              containerPort: 5555
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL needs more than the default 64 MB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
