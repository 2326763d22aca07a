# Runs a server in the trainer's own pod, where batches pass in shared memory. That needs no volume and no common user.
# Put in your two images and your command, and create the claim `feedline-data` first.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: feedline
spec:
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false  # Service links could set FEEDLINE_PORT, which the server reads as --port.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: feedline
          restartPolicy: Always  # This makes it a sidecar, which starts before the trainer and ends with it.
          image: registry.example.com/feedline:0.1.0
          args: [serve, /data]
          env:
            - {name: FEEDLINE_HOST, value: 127.0.0.1}  # Only this pod can reach the server, so it needs no token.
            - name: FEEDLINE_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
          startupProbe:  # The first scan of a large data set is slow.
            exec: {command: [python, /opt/feedline/healthcheck.py]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 720
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: trainer
          image: registry.example.com/trainer:0.1.0
          command: [python, train.py]
          env:
            - {name: FEEDLINE_TARGET, value: "127.0.0.1:50051"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: feedline-data, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
