# This Job fills the caches and makes the JPEG indexes, which busy servers have no time for. The servers do not wait
# for the Job, and use its results as they appear.
apiVersion: batch/v1
kind: Job
metadata:
  name: feedline-warm
spec:
  ttlSecondsAfterFinished: 600  # A Job cannot be changed, so it removes itself before the next `apply`.
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: Ignore  # An evicted warm continues where it stopped.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob  # This exit status means a mistake in the pipelines or the data.
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/component: warm}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: feedline
          image: feedline
          args: [warm, $(DATA)]
          envFrom:
            - configMapRef: {name: feedline}
          env:
            - name: FEEDLINE_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: feedline-data, readOnly: true}
        - name: cache
          persistentVolumeClaim: {claimName: feedline-cache}
        - name: tmp
          emptyDir: {}
