# Turns TLS on, with the Secret `feedline-tls`. Probes and scrapes stay on HTTP, which the same port also speaks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: feedline
      spec:
        template:
          spec:
            containers:
              - name: feedline
                env:
                  - {name: FEEDLINE_TLS_CERT, value: /secrets/tls/tls.crt}
                  - {name: FEEDLINE_TLS_KEY, value: /secrets/tls/tls.key}
                  - {name: FEEDLINE_INSECURE, $patch: delete}
                volumeMounts:
                  - {name: tls, mountPath: /secrets/tls, readOnly: true}
            volumes:
              - name: tls
                secret: {secretName: feedline-tls, defaultMode: 0440}
