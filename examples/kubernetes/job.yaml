# A plain Job on two pods, with the agent inside the training container.
# Needs incidents.yaml.
apiVersion: v1
kind: Service
metadata:
  name: job
spec:
  # Gives each pod a DNS name, whether or not it is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: job
---
apiVersion: batch/v1
kind: Job
metadata:
  name: job
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        rankwatch/scrape: "true"
    spec:
      subdomain: job
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: registry.example.com/training:latest # yours, with torch and rankwatch
          command: [rankwatch, run, --, torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1 # one for each GPU
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=$(RANKWATCH_RUN)-0.$(RANKWATCH_RUN)
            - --master-port=29500
            # Your script goes here. For a page, add --fault=sleep to this one.
            - --module
            - rankwatch.demo.job
            - --steps=3000
          env:
            - name: RANKWATCH_RUN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - {name: RANKWATCH_INCIDENT_DIR, value: /var/lib/rankwatch/incidents}
            - {name: RANKWATCH_LOST_TIME_DIR, value: /var/lib/rankwatch/lost-time}
            # With `stop`, a hang fails the pods. See docs/stopping.md.
            - {name: RANKWATCH_ON_STUCK, value: report}
            # torch looks up the user's name and home, and the image may not know this user.
            - {name: USER, value: trainer}
            - {name: HOME, value: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: incidents, mountPath: /var/lib/rankwatch}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: incidents, persistentVolumeClaim: {claimName: rankwatch-incidents}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
