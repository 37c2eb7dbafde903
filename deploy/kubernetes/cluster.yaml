# Who is where. Each job's list is as long as its StatefulSet's replicas.
apiVersion: v1
kind: ConfigMap
metadata:
  name: farhand-cluster
data:
  cluster.toml: |
    ps = ["farhand-ps-0.farhand:7000"]
    worker = ["farhand-worker-0.farhand:7000", "farhand-worker-1.farhand:7000"]
---
# Being headless, it gives each pod the name POD.farhand, which follows the pod to a new address.
apiVersion: v1
kind: Service
metadata:
  name: farhand
spec:
  clusterIP: None
  # Clients redial by themselves, and a name that is missing until the first probe passes may be cached as missing.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: farhand
  ports:
    - name: grpc
      port: 7000
    - name: data
      port: 7001
