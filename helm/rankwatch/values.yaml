# On every object. kube-prometheus-stack ignores a PodMonitor or a rule unless `release` is the
# name of its own Helm release: `helm list -A` shows it.
commonLabels:
  release: kube-prometheus-stack

# Where training runs. Empty: pods are found in all namespaces. The token, the network policy and
# the AlertmanagerConfig work only beside the pods, so each namespace here gets its own.
namespaces: []
# A label selector for training pods. Empty: those with the label rankwatch/scrape: "true".
podSelector: {}
# The agents' port. A pod on another one names it in the annotation rankwatch/port.
port: 29310

podMonitor:
  enabled: true
  interval: 15s
  # The label `cluster` on every series, where external labels do not add it.
  cluster: ""
  scheme: http # https, for agents with --tls-cert-file
  tlsConfig: {} # {ca: {secret: {name: rankwatch-tls, key: ca.crt}}, serverName: rankwatch}
  relabelings: []
  metricRelabelings: []

rules:
  enabled: true
  # Empty: Prometheus's own evaluation interval.
  interval: ""

dashboards:
  enabled: true
  # One that Grafana's sidecar watches. Empty: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {} # grafana_folder: rankwatch

# For rules and dashboards: the settings of `rankwatch generate`.
selector: "" # 'job="rankwatch", namespace=~"ml-.*"'
labels: {} # {team: ml}
severities: {} # {critical: page, TorchStraggler: info}
runbookBase: "" # where you publish alerts/runbooks
dashboardBase: "" # Grafana's address
agentBase: http://{instance} # how a browser reaches a pod's IP and port
incidentsBase: "" # how it reaches the incidents' server: https://incidents.example.com/{namespace}

# The grouping and inhibition under which one hang is one notification.
alertmanagerConfig:
  enabled: false
  # false: one in the release's namespace, for an Alertmanager that adds no namespace matcher.
  perNamespace: true
  # The operator's receivers, without a name. Their Secrets are read from the object's namespace.
  pages: {} # {pagerdutyConfigs: [{routingKey: {name: pagerduty, key: key}}]}
  warnings: {}
  authors: {} # also gets the pages whose origin is code
  operators: {} # also gets those whose origin is machine, network or storage

# A Secret for --token-file, which opens traces and stacks to its holder.
token:
  enabled: false
  # Empty: made at random for each namespace, and kept on upgrades. Set it if you deploy with
  # `helm template` or Argo CD, which cannot read the old one.
  value: ""

# `rankwatch incidents --serve` and its Service, in each of `namespaces`, for links that outlive a job.
incidents:
  enabled: false
  image: "" # built from rankwatch's Dockerfile: registry.example.com/rankwatch:0.1.0
  imagePullSecrets: []
  # The volume claim on which jobs save their incidents, and their directory within it.
  claim: rankwatch-incidents
  directory: incidents
  # A Secret whose key `token` opens every incident. Empty: the chart's own, if `token` is enabled.
  tokenSecret: ""
  # The jobs' user, or one whose supplementalGroups has their --incident-group.
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
  resources:
    requests: {cpu: 10m, memory: 128Mi}

# Closes the agents' port to all but the namespace's training pods and `from`.
networkPolicy:
  enabled: false
  from:
    - namespaceSelector: {}
      podSelector:
        matchExpressions:
          - {key: app.kubernetes.io/name, operator: In, values: [prometheus, prometheus-agent]}
  # Leaves the pods' other ports open to all. Turn it off where your own policies close them.
  openOtherPorts: true

fullnameOverride: ""
