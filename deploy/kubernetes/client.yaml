apiVersion: batch/v1
kind: Job
metadata:
  name: farhand-client
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {app.kubernetes.io/name: farhand-client}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: client
          image: farhand:local
          command: [python, /opt/farhand/check.py, /etc/farhand/cluster/cluster.toml]
          env:
            - {name: FARHAND_CREDENTIALS, value: /etc/farhand/credentials/cluster.pem}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cluster, mountPath: /etc/farhand/cluster, readOnly: true}
            - {name: credentials, mountPath: /etc/farhand/credentials, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cluster
          configMap: {name: farhand-cluster}
        - name: credentials
          secret: {secretName: farhand-credentials, defaultMode: 288} # 0440: fsGroup may read it.
        - name: tmp
          emptyDir: {}
