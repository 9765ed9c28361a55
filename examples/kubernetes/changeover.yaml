# All the services in one pod. They stay on its loopback; only the eviction webhook is exposed.
apiVersion: v1
kind: ConfigMap
metadata: {name: changeover, namespace: changeover}
data:
  config.yaml: |
    clusters:
      - driver: kubernetes
        kubernetes:
          namespace: changeover-apps
          webhook:
            # The kubelet's port, so a managed control plane's firewall already lets it through.
            listen: 0.0.0.0:10250
            certificate_file: /etc/changeover-webhook/tls.crt
            key_file: /etc/changeover-webhook/tls.key
---
apiVersion: v1
kind: Service
metadata: {name: changeover, namespace: changeover}
spec:
  selector: {app.kubernetes.io/name: changeover}
  ports: [{name: webhook, port: 443, targetPort: webhook}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: changeover, namespace: changeover}
spec:
  replicas: 1
  serviceName: changeover
  selector:
    matchLabels: {app.kubernetes.io/name: changeover}
  template:
    metadata:
      labels: {app.kubernetes.io/name: changeover}
    spec:
      serviceAccountName: changeover
      enableServiceLinks: false  # They would set CHANGEOVER_PORT and the like.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        fsGroup: 10000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: changeover
          image: changeover  # Build it from the Dockerfile here, and push it to your registry.
          args: [up, --config, /etc/changeover/config.yaml]
          ports: [{name: webhook, containerPort: 10250}]
          readinessProbe:
            tcpSocket: {port: webhook}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/changeover}
            - {name: config, mountPath: /etc/changeover}
            - {name: webhook, mountPath: /etc/changeover-webhook}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: changeover}}
        - {name: webhook, secret: {secretName: changeover-webhook}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
