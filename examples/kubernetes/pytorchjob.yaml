# A PyTorchJob on two pods, with the agent inside the training container.
# Needs incidents.yaml, and training-operator 1.8 or later.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: pytorchjob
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
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: pytorch
              image: registry.example.com/training:latest # yours, with torch and rankwatch
              command: [rankwatch, run, --, torchrun]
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
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
