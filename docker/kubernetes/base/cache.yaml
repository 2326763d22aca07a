# The servers and the warm Job share it, so its file system has to support flock.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: feedline-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
