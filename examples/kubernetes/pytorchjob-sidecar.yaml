# A PyTorchJob on two pods, with the agent as a sidecar.
# Needs incidents.yaml, Kubernetes 1.29 and training-operator 1.8 or later.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: pytorchjob-sidecar
spec:
  nprocPerNode: "1" # one for each GPU
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        metadata:
          labels:
            rankwatch/scrape: "true"
        spec:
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
            - name: pytorch
              image: registry.example.com/training:latest # yours, with torch and rankwatch
              command: [rankwatch, run, --no-spawn-agent, --, torchrun]
              args:
                # The operator tells torchrun the rest, in PET_* variables.
                # Your script goes here. For a page, add --fault=sleep to this one.
                - --module
                - rankwatch.demo.job
                - --steps=3000
              env:
                - name: RANKWATCH_RUN
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['training.kubeflow.org/job-name']
                - {name: RANKWATCH_RUNTIME_DIR, value: /run/rankwatch}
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
                - {name: rankwatch, mountPath: /run/rankwatch}
                - {name: tmp, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: rankwatch, emptyDir: {}}
            - {name: incidents, persistentVolumeClaim: {claimName: rankwatch-incidents}}
            - {name: tmp, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
