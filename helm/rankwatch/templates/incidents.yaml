{{- $server := .Values.incidents | default dict }}
{{- if $server.enabled }}
{{- if not $server.image }}
{{- fail "incidents.image: give the image that you built from rankwatch's Dockerfile, such as registry.example.com/rankwatch:0.1.0" }}
{{- end }}
{{- $fullname := include "rankwatch.fullname" . }}
{{- $name := printf "%s-incidents" ($fullname | trunc 53 | trimSuffix "-") }}
{{- $secret := $server.tokenSecret | default (ternary (printf "%s-token" $fullname) "" (eq .Values.token.enabled true)) }}
{{- /* Not the common labels, one of which might put these pods among the training pods. */}}
{{- $own := dict "app.kubernetes.io/name" "rankwatch-incidents" "app.kubernetes.io/instance" .Release.Name }}
{{- range $namespace := include "rankwatch.namespaces" . | splitList " " }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "rankwatch.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels: {{ toJson $own }}
  template:
    metadata:
      labels: {{ toJson $own }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ $server.imagePullSecrets | default list | toJson }}
      securityContext: {{ $server.securityContext | default dict | toJson }}
      containers:
        - name: incidents
          image: {{ $server.image | quote }}
          command:
            - rankwatch
            - incidents
            - {{ printf "/var/lib/rankwatch/%s" ($server.directory | default "") | clean | quote }}
            - --serve=:29311
            {{- if $secret }}
            - --token-file=/etc/rankwatch-incidents/token
            {{- end }}
          ports:
            - {name: http, containerPort: 29311}
          readinessProbe:
            httpGet: {path: /-/healthy, port: http}
            timeoutSeconds: 5
          resources: {{ $server.resources | default dict | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: incidents, mountPath: /var/lib/rankwatch, readOnly: true}
            - {name: tmp, mountPath: /tmp} # a download is packed here
            {{- if $secret }}
            - {name: token, mountPath: /etc/rankwatch-incidents, readOnly: true}
            {{- end }}
      volumes:
        - name: incidents
          persistentVolumeClaim: {claimName: {{ $server.claim | quote }}, readOnly: true}
        - {name: tmp, emptyDir: {}}
        {{- if $secret }}
        - name: token
          secret: {secretName: {{ $secret | quote }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "rankwatch.labels" $ | nindent 4 }}
spec:
  selector: {{ toJson $own }}
  ports:
    - {name: http, port: 29311, targetPort: http}
{{- end }}
{{- end }}
