{{- if .Values.disruptionBudgets.enabled }}
{{- /* A RayCluster has no scale subresource, so budgets for its pods can only state a least number. */}}
{{- $pods := 0 }}
{{- range include "kvferry.groups" . | fromJson }}{{ if . }}{{ $pods = add $pods .replicas }}{{ end }}{{ end }}
{{- $budgets := dict "gateway" (dict "maxUnavailable" 1) "worker" (dict "minAvailable" (sub $pods 1)) }}
{{- if .Values.disruptionBudgets.protectHead }}{{ $_ := set $budgets "head" (dict "minAvailable" 1) }}{{ end }}
{{- range $component, $budget := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvferry.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- toYaml $budget | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvferry.labels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
