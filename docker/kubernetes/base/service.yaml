# The Service is headless, so that its name stands for every ready server and the client spreads its requests over
# them. Behind one virtual address, a trainer's connection would reach a single server.
apiVersion: v1
kind: Service
metadata:
  name: feedline
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 9051, targetPort: http}
