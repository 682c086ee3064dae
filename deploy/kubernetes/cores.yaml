# The cores, and the name by which frontends find them. See docs/cluster.md.
apiVersion: v1
kind: Service
metadata:
  name: engine-cores
spec:
  clusterIP: None # headless: the name has an address for each ready pod
  selector: {app: engine-core, role: core}
  ports:
    - {name: engine, port: 5555}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine-cores
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: engine-core, role: core}
  template:
    metadata:
      labels: {app: engine-core, role: core}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: engine-core, role: core}
      containers:
        - name: core
          image: engine-core:0.1.0
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --address=tcp://0.0.0.0:5555
            - --probe-port=5556
            - --secret-file=/etc/engine-core/secret
          ports:
            - {name: engine, containerPort: 5555}
            - {name: probes, containerPort: 5556}
          resources: # a core sizes its threads and its KV pool from the limits
            limits: {cpu: "4", memory: 8Gi}
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe: # it passes while the model loads, however long that takes
            httpGet: {path: /health, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # serve on until frontends have seen the name change, past a 30 s DNS cache
              exec:
                command: [sleep, "40"]
          volumeMounts:
            - {name: secret, mountPath: /etc/engine-core, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/engine/.cache}
      volumes:
        - name: secret
          secret: {secretName: engine-core}
        - name: shared-memory # for NCCL, between tensor-parallel ranks; the default is 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: cache # downloads and packed weights, so that a restarted container has them
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine-cores
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: engine-core, role: core}
