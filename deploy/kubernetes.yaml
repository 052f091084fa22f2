# Three replicas of the server behind a Service. docs/kubernetes.md says what to set first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnout
  labels:
    app.kubernetes.io/name: turnout
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: turnout
  # One replica is replaced at a time, on the GPU that it frees. With a GPU to spare, swap the two
  # numbers, and a rollout loses no capacity.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 2400 # longer than a drain and a start together
  template:
    metadata:
      labels:
        app.kubernetes.io/name: turnout
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # The preStop sleep, --shutdown-timeout, and time to exit.
      terminationGracePeriodSeconds: 150
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: turnout
          image: registry.example.com/turnout:TAG # the image that you built from the Dockerfile
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --shutdown-timeout=120
            - --public-metrics
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: turnout
                  key: api-key
            - name: HF_TOKEN # for a gated model
              valueFrom:
                secretKeyRef:
                  name: turnout
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1 # as many as --tensor-parallel-size
          # The port opens once the model is ready. This allows 30 minutes to download and load it.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health_generate
              port: http
            periodSeconds: 10
            timeoutSeconds: 25 # the server answers within 20
            failureThreshold: 3
          # A restart would lose the open requests, so this one does not depend on the load.
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # SIGTERM closes the port, so it must wait until the Service has stopped sending requests.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "15"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: kernels
              mountPath: /var/cache/turnout
            - name: models
              mountPath: /var/cache/huggingface
            - name: shm
              mountPath: /dev/shm
            - name: tmp
              mountPath: /tmp
            - name: home
              mountPath: /home/turnout
      volumes:
        - name: kernels
          persistentVolumeClaim:
            claimName: turnout-kernels
        - name: models
          persistentVolumeClaim:
            claimName: turnout-models
        - name: shm # for NCCL, under tensor parallelism
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
        - name: tmp
          emptyDir: {}
        - name: home
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: turnout
  labels:
    app.kubernetes.io/name: turnout
spec:
  selector:
    app.kubernetes.io/name: turnout
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnout
  labels:
    app.kubernetes.io/name: turnout
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: turnout
---
# Replicas on several nodes mount both claims at once, so their storage class must offer
# ReadWriteMany. Add a storageClassName if the default one does not.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: turnout-kernels
  labels:
    app.kubernetes.io/name: turnout
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: turnout-models
  labels:
    app.kubernetes.io/name: turnout
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
