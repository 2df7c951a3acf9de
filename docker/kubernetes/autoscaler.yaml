# prometheus-adapter supplies the two metrics, given the rule in adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: octavo
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: octavo
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: octavo_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
    # With enough pods the queue is empty, and by itself would take them away again.
    - type: Pods
      pods:
        metric: {name: octavo_requests_running}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    scaleUp: # the queue stays long while new pods load
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 180}
