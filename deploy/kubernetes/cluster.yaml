# Where the workers announce themselves and keep the cluster's secrets. Its class must keep files' owners and modes, as
# NFS and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: farhand-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
# The StatefulSet asks for one. Farhand itself dials the addresses that the pods announce.
apiVersion: v1
kind: Service
metadata:
  name: farhand
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: farhand
  ports:
    - name: grpc
      port: 7000
    - name: data
      port: 7001
