{{- if not .Values.ledger.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvferry.metadata" (list . "ledger") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.ledger.accessMode }}]
  {{- with .Values.ledger.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.ledger.size }}}
{{- end }}
{{- if .Values.ledger.site }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvferry.metadata" (list . "site") | nindent 2 }}
data:
  site.toml: {{ toJson .Values.ledger.site }}
{{- end }}
