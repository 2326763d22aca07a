# The servers and the warm Job share this cache, so its file system has to support flock. User 10001 must be able to
# write to it, and many shared file systems, such as NFS, ignore the pods' fsGroup.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: feedline-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
