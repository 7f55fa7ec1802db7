# A plain Job on two pods, whose image and command know nothing of rankwatch.
# An init container brings the probe, and the agent is a sidecar.
# Needs incidents.yaml, and Kubernetes 1.29 or later.
apiVersion: v1
kind: Service
metadata:
  name: job-init-container
spec:
  # Gives each pod a DNS name, whether or not it is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: job-init-container
---
apiVersion: batch/v1
kind: Job
metadata:
  name: job-init-container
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
      subdomain: job-init-container
      restartPolicy: Never
      automountServiceAccountToken: false
      # The agent reads the workers' stacks and states, which also takes the same user.
      shareProcessNamespace: true
      # For the job to stop, and then one more scrape.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The probe needs only the standard library, so it works in any Python from 3.10 on.
        - name: rankwatch-probe
          image: registry.example.com/rankwatch:0.1.0 # from the Dockerfile
          command: [cp, -r, /opt/rankwatch/package/rankwatch, /probe/]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
            limits: {cpu: 500m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: probe, mountPath: /probe}
        - name: rankwatch
          # A sidecar: it ends after training, and lets the pod complete.
          restartPolicy: Always
          image: registry.example.com/rankwatch:0.1.0 # from the Dockerfile
          command: [rankwatch, agent]
          env:
            - {name: RANKWATCH_RUNTIME_DIR, value: /run/rankwatch}
            - {name: RANKWATCH_INCIDENT_DIR, value: /var/lib/rankwatch/incidents}
            - {name: RANKWATCH_LOST_TIME_DIR, value: /var/lib/rankwatch/lost-time}
          lifecycle:
            # The agent removes a worker's folder once Prometheus has seen how it ended.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - while ls -d "$RANKWATCH_RUNTIME_DIR"/*/worker-* >/dev/null 2>&1; do sleep 1; done
          # Requests equal to limits keep a Guaranteed pod Guaranteed.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rankwatch, mountPath: /run/rankwatch}
            - {name: incidents, mountPath: /var/lib/rankwatch}
      containers:
        - name: trainer
          image: registry.example.com/torch:latest # yours, unchanged
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1 # one for each GPU
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=$(RANKWATCH_RUN)-0.$(RANKWATCH_RUN)
            - --master-port=29500
            - train.py # your script
          env:
            - name: RANKWATCH_RUN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            # From `rankwatch env --format pod`. If the image sets PYTHONPATH, add that after a colon.
            - {name: PYTHONPATH, value: /opt/rankwatch/package/rankwatch/probe/boot}
            - {name: RANKWATCH_SITE_PYTHON, value: /opt/rankwatch/bin/python}
            - {name: RANKWATCH_SPAWN_AGENT, value: "False"}
            - {name: RANKWATCH_RUNTIME_DIR, value: /run/rankwatch}
            # With `stop`, a hang fails the pods. See docs/stopping.md.
            - {name: RANKWATCH_ON_STUCK, value: report}
            # torch looks up the user's name and home, and the image may not know this user.
            - {name: USER, value: trainer}
            - {name: HOME, value: /tmp}
          lifecycle:
            # Tells the agent that the ranks are about to be stopped, and have not failed.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - for rank in /run/rankwatch/*/worker-*/; do true >"$rank"stopping; done
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: probe, mountPath: /opt/rankwatch/package, readOnly: true}
            - {name: rankwatch, mountPath: /run/rankwatch}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: probe, emptyDir: {}}
        - {name: rankwatch, emptyDir: {}}
        - {name: incidents, persistentVolumeClaim: {claimName: rankwatch-incidents}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
