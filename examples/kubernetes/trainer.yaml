# Kubeflow Trainer's torch-distributed runtime with rankwatch added, and a TrainJob that uses it.
# The runtime is applied once for the cluster. It needs Kubernetes 1.29 or later.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-rankwatch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    rankwatch/scrape: "true"
                spec:
                  # The agent reads the workers' stacks and states, which also takes the same user.
                  shareProcessNamespace: true
                  # For the job to stop, and then one more scrape.
                  terminationGracePeriodSeconds: 60
                  # All containers must run as one user. Trainer's SDK writes the script into the image's
                  # working directory, which in PyTorch's image only root may.
                  securityContext: {runAsUser: 0, runAsGroup: 0}
                  initContainers:
                    # The probe needs only the standard library, so it works in any Python from 3.10 on.
                    - name: rankwatch-probe
                      image: registry.example.com/rankwatch:0.1.0 # from the Dockerfile
                      command: [cp, -r, /opt/rankwatch/package/rankwatch, /probe/]
                      resources:
                        requests: {cpu: 500m, memory: 64Mi}
                        limits: {cpu: 500m, memory: 64Mi}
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
                      volumeMounts:
                        - {name: rankwatch, mountPath: /run/rankwatch}
                        - {name: incidents, mountPath: /var/lib/rankwatch}
                  containers:
                    - name: node
                      image: pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime
                      env:
                        - name: RANKWATCH_RUN
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                        # From `rankwatch env --format pod`.
                        - {name: PYTHONPATH, value: /opt/rankwatch/package/rankwatch/probe/boot}
                        - {name: RANKWATCH_SITE_PYTHON, value: /opt/rankwatch/bin/python}
                        - {name: RANKWATCH_SPAWN_AGENT, value: "False"}
                        - {name: RANKWATCH_RUNTIME_DIR, value: /run/rankwatch}
                        # With `stop`, a hang fails the pods. See docs/stopping.md.
                        - {name: RANKWATCH_ON_STUCK, value: report}
                      lifecycle:
                        # Tells the agent that the ranks are about to be stopped, and have not failed.
                        preStop:
                          exec:
                            command:
                              - sh
                              - -c
                              - for rank in /run/rankwatch/*/worker-*/; do true >"$rank"stopping; done
                      volumeMounts:
                        - {name: probe, mountPath: /opt/rankwatch/package, readOnly: true}
                        - {name: rankwatch, mountPath: /run/rankwatch}
                  volumes:
                    - {name: probe, emptyDir: {}}
                    - {name: rankwatch, emptyDir: {}}
                    # Deleted with the pod. If every namespace has the claim of incidents.yaml, use that.
                    - {name: incidents, emptyDir: {}}
---
# Only the runtime's name is new to a user.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: trainer
spec:
  runtimeRef: {name: torch-rankwatch}
  trainer:
    image: registry.example.com/torch:latest # yours, unchanged
    command: [torchrun, train.py]
    numNodes: 2
    numProcPerNode: 1
