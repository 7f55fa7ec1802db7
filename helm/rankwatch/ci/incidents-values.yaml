namespaces: [ml, research]
token:
  enabled: true
incidents:
  enabled: true
  image: registry.example.com/rankwatch:0.1.0
incidentsBase: https://incidents.example.com/{namespace}
