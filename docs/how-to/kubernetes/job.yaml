# Eight pods start at once, on any nodes. Four run at a time, each with its own seat.
apiVersion: batch/v1
kind: Job
metadata: {name: simulate, namespace: slotbag}
spec:
  completions: 8
  parallelism: 8
  template:
    spec:
      restartPolicy: OnFailure # as when the node's daemon has not started yet
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 2000 # the pool's group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: simulate
          image: registry.example/slotbag:1
          command: [slotbag, run, seats, --]
          args: [sh, -c, 'echo "using seat $SEAT"; sleep 10']
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: slotbag, mountPath: /run/slotbag, readOnly: true}
      volumes:
        - name: slotbag
          hostPath: {path: /run/slotbag, type: Directory}
