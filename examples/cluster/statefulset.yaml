# Four daemons of the Containerfile's image. Put its name in your registry under `image`, and then:
#
#   kubectl create secret generic pipeshard --from-file=token
#   kubectl apply -f examples/cluster/statefulset.yaml
#
# A launcher in a pod of the same namespace reaches them with kubernetes.cluster.
apiVersion: v1
kind: Service
metadata:
  name: pipeshard
spec:
  clusterIP: None
  # A daemon that has just restarted, or that drains, keeps its name.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pipeshard
  ports:
    - name: grpc
      port: 7117
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: pipeshard
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: pipeshard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pipeshard
    spec:
      # Longer than --drain-timeout, which is 60 seconds by default.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: worker
          image: pipeshard:0.1.0
          args: ["worker", "--interface", "eth0", "--token-file", "/etc/pipeshard/token"]
          ports:
            - name: grpc
              containerPort: 7117
          # Its gRPC probe speaks no TLS.
          readinessProbe:
            tcpSocket:
              port: 7117
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: ["ALL"]
          volumeMounts:
            - name: token
              mountPath: /etc/pipeshard
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: pipeshard
            defaultMode: 288 # 0440
