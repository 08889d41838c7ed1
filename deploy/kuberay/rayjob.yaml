# Rollout workers on KubeRay, for the chart's release "compaction" in the same namespace.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollouts
spec:
  entrypoint: python /home/ray/ray_rollouts.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      # The driver runs here. Episodes do not, as the job cannot outlive its head.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: compaction-ray:0.1.0
              # The driver hands both to its workers.
              env:
                - name: COMPACTION_ADDRESS
                  valueFrom:
                    configMapKeyRef: {name: compaction, key: address}
                - name: COMPACTION_TOKEN
                  valueFrom:
                    secretKeyRef: {name: compaction-token, key: token}
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: episodes
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: compaction-ray:0.1.0
                resources:
                  limits: {cpu: 2, memory: 4Gi}
