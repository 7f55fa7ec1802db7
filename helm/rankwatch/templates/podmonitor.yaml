{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rankwatch.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rankwatch.labels" . | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.namespaces }}
    matchNames:
      {{- toYaml . | nindent 6 }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    {{- include "rankwatch.podSelector" . | nindent 4 }}
  podMetricsEndpoints:
    # No port is named, since that would leave out the pods that declare none. Each container and
    # port of a pod then gives the same target, and Prometheus scrapes it once.
    - path: /metrics
      interval: {{ .Values.podMonitor.interval | quote }}
      {{- with .Values.podMonitor.scheme }}
      scheme: {{ . | quote }}
      {{- end }}
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_phase]
          regex: Running
        - action: labeldrop
          regex: container
        - action: replace
          targetLabel: __tmp_port
          replacement: {{ .Values.port | int | quote }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_annotation_rankwatch_port]
          regex: ([0-9]+)
          targetLabel: __tmp_port
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip, __tmp_port]
          regex: ([0-9.]+);(.+)
          targetLabel: __address__
          replacement: ${1}:${2}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip, __tmp_port]
          regex: (.*:.*);(.+)
          targetLabel: __address__
          replacement: "[${1}]:${2}"
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - action: replace
          targetLabel: job
          replacement: {{ include "rankwatch.fullname" . | quote }}
        # The operator shards by __tmp_hash, and the rules need all of a job's pods on one shard.
        # The last of these labels that a pod has names its job. With none, its namespace does.
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace]
          targetLabel: __tmp_hash
        {{- range list "batch_kubernetes_io_job_name" "training_kubeflow_org_job_name" "jobset_sigs_k8s_io_jobset_name" }}
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_{{ . }}]
          regex: (.+);(.+)
          targetLabel: __tmp_hash
          replacement: ${1}/${2}
        {{- end }}
        {{- with .Values.podMonitor.cluster }}
        - action: replace
          targetLabel: cluster
          replacement: {{ replace "$" "$$" . | quote }}
        {{- end }}
        {{- with .Values.podMonitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podMonitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
