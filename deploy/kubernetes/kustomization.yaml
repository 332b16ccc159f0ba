apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs:
      app.kubernetes.io/name: kvrelay
    includeSelectors: true

resources:
  - redis.yaml
  - gateway.yaml
  - prefill.yaml
  - decode.yaml
  - network-policy.yaml

patches:
  - path: common.yaml
    target:
      kind: Deployment
      name: kvrelay-(gateway|prefill|decode)
  - path: worker.yaml
    target:
      kind: Deployment
      name: kvrelay-(prefill|decode)

# Set newName to where you pushed the image that the Dockerfile builds.
images:
  - name: kvrelay
    newTag: 0.1.0

configMapGenerator:
  - name: kvrelay
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      # To roll out other weights, put their tag or commit here and apply again.
      - KVRELAY_REVISION=main
      - KVRELAY_DRAIN_TIMEOUT_SECONDS=600 # a stream cannot move to other weights, so it must end
      - KVRELAY_REDIS_URL=redis://kvrelay-redis:6379/0
      - KVRELAY_CLUSTER_SECRET_FILE=/secret/cluster
      - KVRELAY_HOST=0.0.0.0
      - KVRELAY_PORT=8000
      - KVRELAY_PEER_PORT=5555
