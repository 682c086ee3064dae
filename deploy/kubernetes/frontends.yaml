# The HTTP server, over whichever cores the name engine-cores leads to. See docs/cluster.md.
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine-core, role: frontend}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine-frontends
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: engine-core, role: frontend}
  template:
    metadata:
      labels: {app: engine-core, role: frontend}
    spec:
      terminationGracePeriodSeconds: 330 # more than --shutdown-delay plus --shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: frontend
          image: engine-core:0.1.0
          args:
            - serve
            - --host=0.0.0.0
            - --port=8000
            - --connect=dns://engine-cores:5555
            - --secret-file=/etc/engine-core/secret
            - --recovery-timeout=60
            - --shutdown-delay=15
            - --shutdown-timeout=300
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          startupProbe: # it listens once it has found a core
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe: # after two minutes with no usable core, start afresh with any that there are
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          volumeMounts:
            - {name: secret, mountPath: /etc/engine-core, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: engine-core}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine-frontends
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: engine-core, role: frontend}
