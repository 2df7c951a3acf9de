apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels:
      app: octavo
  progressDeadlineSeconds: 2400 # longer than the startup probe allows
  strategy:
    rollingUpdate:
      maxSurge: 1 # needs a spare GPU; without one, swap these two numbers
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app: octavo
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The pause before the signal, --shutdown-timeout, and 10 s to exit.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: octavo
          image: octavo
          args:
            - Qwen/Qwen3-8B
            - --shutdown-timeout=120
          env:
            - name: OCTAVO_API_KEY # named, so that the pod does not start if the secret lacks it
              valueFrom:
                secretKeyRef: {name: octavo, key: OCTAVO_API_KEY}
          envFrom:
            - secretRef: # for HF_TOKEN, which a gated model needs
                name: octavo
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: 1 # as many as --tensor-parallel-size
          startupProbe: # 30 minutes, for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # for a stuck front end, and an engine that is past --engine-timeout
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # the Service still sends requests for a moment, and a drain refuses them
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /cache/models}
            - {name: kernels, mountPath: /cache/kernels}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With a ReadWriteMany claim for these two, a new pod downloads and compiles nothing.
        - {name: models, emptyDir: {}}
        - {name: kernels, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # for NCCL
