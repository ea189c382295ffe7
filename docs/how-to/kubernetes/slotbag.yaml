# etcd, and slotbag's daemon on every node. ../cluster.md makes the images and the two secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: slotbag
  labels:
    pod-security.kubernetes.io/enforce: privileged # for hostPath and hostPID
---
apiVersion: v1
kind: Service
metadata: {name: etcd, namespace: slotbag}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the members must find each other to become ready
  selector: {app: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: etcd, namespace: slotbag}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: etcd}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd, namespace: slotbag}
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: etcd}
  template:
    metadata:
      labels: {app: etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # etcd would read variables that begin with ETCD_
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: etcd}
          nodeTaintsPolicy: Honor
      containers:
        - name: etcd
          image: registry.example/slotbag-etcd:1
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/var/lib/etcd/data
            - --auto-compaction-retention=1h
            - --initial-cluster=etcd-0=https://etcd-0.etcd.slotbag.svc:2380,etcd-1=https://etcd-1.etcd.slotbag.svc:2380,etcd-2=https://etcd-2.etcd.slotbag.svc:2380
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD).etcd.slotbag.svc:2380
            - --peer-cert-file=/etc/etcd/etcd.crt
            - --peer-key-file=/etc/etcd/etcd.key
            - --peer-trusted-ca-file=/etc/etcd/ca.crt
            - --peer-client-cert-auth
            - --peer-cert-allowed-hostname=$(POD).etcd.slotbag.svc
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(POD).etcd.slotbag.svc:2379
            - --cert-file=/etc/etcd/etcd.crt
            - --key-file=/etc/etcd/etcd.key
            - --trusted-ca-file=/etc/etcd/ca.crt
            - --client-cert-auth
            - --listen-metrics-urls=http://0.0.0.0:2381
          readinessProbe:
            httpGet: {path: /health, port: 2381}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /etc/etcd, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: etcd-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: pools, namespace: slotbag}
data:
  pools.conf: |
    [seats]
    values = a,b,c,d
    env = SEAT
    group = 2000
    host_timeout = 5m
    cluster = etcds://etcd-0.etcd.slotbag.svc,etcd-1.etcd.slotbag.svc,etcd-2.etcd.slotbag.svc
    cluster_ca_file = /etc/slotbag-tls/ca.crt
    cluster_cert_file = /etc/slotbag-tls/host.crt
    cluster_key_file = /etc/slotbag-tls/host.key
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: slotbagd, namespace: slotbag}
spec:
  selector:
    matchLabels: {app: slotbagd}
  template:
    metadata:
      labels: {app: slotbagd}
    spec:
      automountServiceAccountToken: false
      hostPID: true # the daemon must see the processes that use its pools
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      securityContext:
        runAsUser: 0 # who owns the node's directories
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: slotbagd
          image: registry.example/slotbag:1
          command: [slotbagd, --system, --config, /etc/slotbag/pools.conf]
          env:
            # The pod's own name changes whenever it is replaced.
            - name: SLOTBAG_HOST_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          readinessProbe:
            exec:
              command: [slotbag, status, --system]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [KILL, BPF, PERFMON] # the last two only load the probes, and are optional
          volumeMounts:
            - {name: run, mountPath: /run/slotbag}
            - {name: backup, mountPath: /var/lib/slotbag}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
            - {name: pools, mountPath: /etc/slotbag, readOnly: true}
            - {name: tls, mountPath: /etc/slotbag-tls, readOnly: true}
      volumes:
        - name: run # keeps the leases while the pod is replaced
          hostPath: {path: /run/slotbag, type: DirectoryOrCreate}
        - name: backup # keeps the host's id through a reboot
          hostPath: {path: /var/lib/slotbag, type: DirectoryOrCreate}
        - name: machine-id
          hostPath: {path: /etc/machine-id, type: File}
        - name: pools
          configMap: {name: pools}
        - name: tls
          secret: {secretName: slotbag-tls, defaultMode: 0400}
