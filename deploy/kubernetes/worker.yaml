# kubectl scale deployment farhand-worker --replicas=N changes the pools of running programs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: farhand-worker
spec:
  replicas: 2
  # A new pod is ready before an old one drains.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: worker}
    spec:
      # Longer than --drain, so that a pod that is deleted or evicted hands its blocks over.
      terminationGracePeriodSeconds: 130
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
        - name: farhand
          image: farhand:local
          command:
            - farhand
            - worker
            - --join=/shared/cluster
            - --job=worker
            # Where pods have IPv6 addresses, put the variable in brackets.
            - --advertise=$(POD_IP):7000
            - --data-port=7001
            - --drain=120
            - --threads=2
            # Below the container's limit, so that too large a tensor is an error and not the end of the pod.
            - --memory-limit=3GiB
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 7000}
            - {name: data, containerPort: 7001}
          # Kubernetes' gRPC probe cannot show a certificate, which every call needs.
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 10}
          livenessProbe: {tcpSocket: {port: grpc}, periodSeconds: 20, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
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
