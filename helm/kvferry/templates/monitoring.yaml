{{- $monitoring := .Values.monitoring }}
{{- $ours := include "kvferry.selector" . | fromYaml }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kvferry.name" . }}
  labels: {{ merge dict $ours $monitoring.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "kvferry.labels" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: {{ include "kvferry.secret" . }}, key: admin-key}
      {{- if .Values.gateway.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson $monitoring.tlsConfig }}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kvferry.name" . }}
  labels: {{ merge dict $ours $monitoring.labels | toJson }}
spec: {{- .Files.Get "alerts.yml" | required "The chart lacks alerts.yml, a link into deploy/." | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvferry.name" . }}-dashboards
  labels: {{ merge dict $ours $monitoring.dashboardLabels | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  kvferry-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
