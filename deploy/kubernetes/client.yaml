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
        # Otherwise each new pod would open the cluster's folder to the group, and it would be refused.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: client
          image: farhand:local
          command: [python, /opt/farhand/check.py, /shared/cluster, --min-tasks=3]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: farhand-shared}
        - name: tmp
          emptyDir: {}
