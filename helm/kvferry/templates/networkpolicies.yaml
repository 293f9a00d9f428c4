{{- if .Values.networkPolicy.enabled }}
{{- $peer := dict }}
{{- range list "head" "worker" "gateway" }}
{{- $_ := set $peer . (dict "podSelector" (dict "matchLabels" (include "kvferry.labels" (list $ .) | fromYaml))) }}
{{- end }}
{{- $ray := list $peer.head $peer.worker }}
{{- $ours := append $ray $peer.gateway }}
{{- /* Ray, UCX and the workers listen on ports of their own choosing. */}}
{{- $rules := dict
  "head" (list (dict "from" $ray) (dict "from" (list $peer.gateway) "ports" (list (dict "port" 7000))))
  "worker" (list (dict "from" $ours))
  "gateway" (list (dict "from" .Values.networkPolicy.clients "ports" (list (dict "port" 8000) (dict "port" 8001))))
}}
{{- if .Values.redis.bundled }}
{{- $_ := set $rules "redis" (list (dict "from" (list $peer.head $peer.gateway) "ports" (list (dict "port" 6379)))) }}
{{- $_ := set $rules "redis-cache" (list (dict "from" $ours "ports" (list (dict "port" 6379)))) }}
{{- end }}
{{- range $component, $ingress := $rules }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvferry.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvferry.labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $ingress | nindent 4 }}
{{- end }}
{{- end }}
