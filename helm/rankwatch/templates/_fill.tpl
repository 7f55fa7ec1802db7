{{/*
The JSON of a file in generated/, with the values in place of its placeholders.
Takes (list $ PATH). exporter/rankwatch/mixin/chart.py writes those files and describes them.
*/}}
{{- define "rankwatch.fill" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- include "rankwatch.check" $root -}}
{{- $text := $root.Files.Get (last .) -}}

{{- range $setting := list "selector" "labels" "runbookBase" "dashboardBase" "incidentsBase" -}}
  {{- $given := not (empty (get $values $setting)) -}}
  {{- $text = regexReplaceAll (printf `(?m)^[%s]%s .*\n` (ternary "-" "+" $given) $setting) $text "" -}}
  {{- $text = regexReplaceAll (printf `(?m)^[-+]%s ` $setting) $text "" -}}
{{- end -}}

{{- $severities := $values.severities | default dict -}}
{{- range regexFindAll `<severity:\w+:\w*>` $text -1 | uniq -}}
  {{- $parts := trimSuffix ">" . | splitList ":" -}}
  {{- $level := get $severities (index $parts 2) | default (index $parts 1) -}}
  {{- $text = replace . (get $severities $level | default $level) $text -}}
{{- end -}}

{{- range regexFindAll `<agentBase:[^>]*>` $text -1 | uniq -}}
  {{- $instance := trimPrefix "<agentBase:" . | trimSuffix ">" -}}
  {{- $text = replace . (include "rankwatch.url" $values.agentBase | replace "{instance}" $instance) $text -}}
{{- end -}}
{{- range regexFindAll `<incidentsBase:[^>]*>` $text -1 | uniq -}}
  {{- $namespace := trimPrefix "<incidentsBase:" . | trimSuffix ">" -}}
  {{- $text = replace . (include "rankwatch.url" $values.incidentsBase | replace "{namespace}" $namespace) $text -}}
{{- end -}}
{{- if hasPrefix "https://{instance}" $values.agentBase -}}
  {{- $text = replace "curl 'http://" "curl -k 'https://" $text -}}
{{- end -}}
{{- $text = replace "<runbookBase>" (include "rankwatch.url" $values.runbookBase) $text -}}
{{- $text = replace "<dashboardBase>" (include "rankwatch.url" $values.dashboardBase) $text -}}

{{- $matchers := list -}}
{{- $entries := list -}}
{{- range $name, $value := $values.labels -}}
  {{- $quoted := toString $value | toRawJson -}}
  {{- $matchers = append $matchers (printf "%s=%s" $name $quoted) -}}
  {{- $entries = append $entries (printf "%q: %s" $name $quoted) -}}
{{- end -}}
{{- $labels := include "rankwatch.escaped" (join ", " $matchers) -}}
{{- $selector := include "rankwatch.matchers" $root | fromJsonArray | join ", " | include "rankwatch.escaped" -}}
{{- $text
  | replace `"<label>": "<value%>"` (join ", " $entries)
  | replace `<label>=\"<value%>\"` $labels
  | replace `<label>=\"<value%%>\"` (replace "%" "%%" $labels)
  | replace "<selector%>" $selector
  | replace "<selector%%>" (replace "%" "%%" $selector) -}}
{{- end -}}

{{/* Text as it stands between the quotes of a JSON string. */}}
{{- define "rankwatch.escaped" -}}
{{- toRawJson . | trimPrefix `"` | trimSuffix `"` -}}
{{- end -}}

{{- define "rankwatch.url" -}}
{{- regexReplaceAll "/+$" (. | default "") "" | include "rankwatch.escaped" -}}
{{- end -}}
