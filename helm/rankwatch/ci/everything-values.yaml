# Every value differs from its default, and text holds what JSON, YAML or printf could spoil.
commonLabels: {release: prometheus, tier: 1}
namespaces: [ml, research]
podSelector:
  matchExpressions:
    - {key: training.kubeflow.org/job-name, operator: Exists}
port: 9400
podMonitor:
  interval: 5s
  cluster: east
  relabelings:
    - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_queue], targetLabel: queue}
  metricRelabelings:
    - {action: drop, sourceLabels: [__name__], regex: torch_wait_max_seconds}
rules:
  interval: 10s
dashboards:
  namespace: grafana
  labels: {grafana_dashboard: null, dashboard: "true"}
  annotations: {grafana_folder: Training}
selector: '{job = watch,namespace=~"ml|res.*\\.?$", queue!="50% \"a, b\" <&>"}'
labels: {team: ml, share: "100%s of R&D's \"GPUs\" \\ é: #1"}
severities: {critical: page, warning: ticket, TorchStraggler: info, TorchJobIdle: critical}
runbookBase: https://wiki.example.com/ml%20ops/runbooks/
dashboardBase: https://grafana.example.com/
agentBase: https://proxy.example.com/{instance}/
incidentsBase: https://incidents.example.com/{namespace}/
alertmanagerConfig:
  enabled: true
  pages:
    pagerdutyConfigs:
      - routingKey: {name: pagerduty, key: key}
        sendResolved: true
        description: "{{ .CommonAnnotations.description }}"
  warnings:
    webhookConfigs:
      - url: https://chat.example.com/hook
token:
  enabled: true
networkPolicy:
  enabled: true
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  openOtherPorts: false
fullnameOverride: watch
