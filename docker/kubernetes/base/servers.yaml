apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  minReadySeconds: 15  # Trainers need this time to find a new server before an old one stops.
  progressDeadlineSeconds: 3600  # The first scan of a large data set is slow.
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # Service links could set FEEDLINE_PORT, which the server reads as --port.
      # Keep this above FEEDLINE_DRAIN_SECONDS. No preStop pause is needed, since a refused trainer asks another server.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: feedline
          image: feedline
          args: [serve, $(DATA)]
          envFrom:
            - configMapRef: {name: feedline}
          env:
            - {name: FEEDLINE_TOKEN_FILE, value: /secrets/feedline/token}
            - {name: FEEDLINE_INSECURE, value: "1"}  # Tokens cross the cluster unencrypted, unless `tls` is added.
            - {name: FEEDLINE_DRAIN_SECONDS, value: "20"}
            # A CPU limit would throttle, and without one the server would count all of the node's cores.
            - name: FEEDLINE_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 9051}
          # /healthz answers during a scan and /readyz after it, so no scan is too long. What comes before the port is
          # open, such as a Python file's imports and a GPU's self-test, gets ten minutes.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /secrets/feedline, readOnly: true}  # A subPath would not see a rotation.
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: feedline-data, readOnly: true}
        - name: cache
          persistentVolumeClaim: {claimName: feedline-cache}
        - name: tmp
          emptyDir: {}
        - name: token
          secret: {secretName: feedline-token, defaultMode: 0440}
