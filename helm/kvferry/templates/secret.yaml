{{- $given := .Values.secrets }}
{{- if and $given.existing (or $given.apiKeys $given.hfToken $given.redisUrl $given.storageUrl) }}
{{- fail "With secrets.existing, put api-keys, hf-token, redis-url and storage-url into that Secret." }}
{{- end }}
{{- if not $given.existing }}
{{- if or (eq .Values.redis.bundled (not (empty $given.redisUrl))) (and .Values.redis.bundled $given.storageUrl) }}
{{- fail "Either keep redis.bundled, or set it to false and give secrets.redisUrl." }}
{{- end }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kvferry.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvferry.name" . }}
  labels: {{- include "kvferry.selector" . | nindent 4 }}
data:
  {{- range list "ray-token" "cluster-secret" "redis-password" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- range $key, $value := dict "api-keys" (join " " $given.apiKeys) "hf-token" $given.hfToken "redis-url" $given.redisUrl "storage-url" $given.storageUrl }}
  {{- if $value }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
