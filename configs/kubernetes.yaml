# A deployment and its service. docs/install.md says how to use them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sconce
spec:
  replicas: 1
  selector:
    matchLabels: { app: sconce }
  template:
    metadata:
      labels: { app: sconce }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # This must be longer than the pause before the stop plus --drain-seconds.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: sconce
          # Build the Dockerfile, and name your copy of the image here.
          image: localhost/sconce:0.1.0
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --max-model-len, 8K, --log-format, json]
          env:
            - name: SCONCE_API_KEY
              valueFrom:
                secretKeyRef: { name: sconce, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          # The threads and the cache follow these limits. For a GPU, add `nvidia.com/gpu: 1` and use the CUDA image.
          resources:
            limits: { cpu: 4, memory: 8Gi }
          # /health is a 503 until the model has loaded. This allows 30 minutes for that and the download.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          lifecycle:
            # The service needs a moment to stop sending requests here.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # With a persistent volume here, a new pod does not download the model again.
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: sconce
spec:
  selector: { app: sconce }
  ports:
    - { name: http, port: 8000, targetPort: http }
