{{/* Short enough for the suffixes that KubeRay adds. */}}
{{- define "kvferry.name" -}}
{{- $name := contains "kvferry" .Release.Name | ternary .Release.Name (printf "%s-kvferry" .Release.Name) -}}
{{- if gt (len $name) 40 }}{{ fail "The release's name is too long: 32 characters at most." }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* KubeRay selects its head by app.kubernetes.io/name, so that label is left to it. */}}
{{- define "kvferry.selector" -}}
app.kubernetes.io/part-of: kvferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT), as does the next. */}}
{{- define "kvferry.labels" -}}
{{ include "kvferry.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvferry.metadata" -}}
name: {{ include "kvferry.name" (first .) }}-{{ last . }}
labels: {{- include "kvferry.labels" . | nindent 2 }}
{{- end }}

{{- define "kvferry.secret" -}}
{{ .Values.secrets.existing | default (include "kvferry.name" .) | quote }}
{{- end }}

{{/* Takes (list $ VARIABLE KEY OPTIONAL). */}}
{{- define "kvferry.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "kvferry.secret" (first .) }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end }}

{{- define "kvferry.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ SECTION), where the section of the values may say where the pod goes. */}}
{{- define "kvferry.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* What the head, worker and gateway containers share. It ends in their `env` list. */}}
{{- define "kvferry.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  readOnlyRootFilesystem: true
  {{- include "kvferry.containerSecurity" . | nindent 2 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shared-mem, mountPath: /dev/shm}
  - {name: models, mountPath: /models}
  - {name: data, mountPath: /data}
  - {name: settings, mountPath: /etc/kvferry, readOnly: true}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
env:
  - {name: HOME, value: /tmp}
  - {name: NUMBA_CACHE_DIR, value: /tmp/numba} # The image is read-only, and Ray's processes get another HOME.
  - {name: HF_HOME, value: /models}
  - {name: KVFERRY_LOG_FORMAT, value: {{ .Values.logFormat }}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- include "kvferry.secretEnv" (list . "HF_TOKEN" "hf-token" true) | nindent 2 }}
  {{- range .Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes a dict of `root`, `sharedMemory`, and optionally the source of `data` and the projections in `settings`. */}}
{{- define "kvferry.volumes" -}}
{{- $empty := dict "emptyDir" dict -}}
- {name: tmp, emptyDir: {}}
- {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: {{ .sharedMemory | quote }}}}
- {{ merge (dict "name" "models") (.root.Values.modelCache | default $empty) | toJson }}
- {{ merge (dict "name" "data") (.data | default $empty) | toJson }}
- {{ merge (dict "name" "settings") (empty .settings | ternary $empty (dict "projected" (dict "sources" .settings))) | toJson }}
{{- range .root.Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The environment of `kvferry serve`, on the head and in gateways. */}}
{{- define "kvferry.serveEnv" -}}
{{ include "kvferry.secretEnv" (list . "KVFERRY_CLUSTER_SECRET" "cluster-secret" false) }}
{{- if .Values.redis.bundled }}
{{ include "kvferry.secretEnv" (list . "REDIS_PASSWORD" "redis-password" false) }}
- name: KVFERRY_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "kvferry.name" . }}-redis-cache:6379
- name: KVFERRY_STORAGE_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "kvferry.name" . }}-redis:6379
{{- else }}
{{ include "kvferry.secretEnv" (list . "KVFERRY_REDIS_URL" "redis-url" false) }}
{{ include "kvferry.secretEnv" (list . "KVFERRY_STORAGE_URL" "storage-url" true) }}
{{- end }}
{{- end }}

{{/* The flags that both take. Gateways count goodput by the autoscaler's goals. */}}
{{- define "kvferry.serveArgs" -}}
- {{ .Values.model | quote }}
- --data-dir=/data
- --drain-timeout={{ int .Values.gateway.drainSeconds }}
{{- with .Values.planner.firstTokenMs }}
- --first-token-ms={{ . }}
{{- end }}
{{- with .Values.planner.perTokenMs }}
- --per-token-ms={{ . }}
{{- end }}
{{- range .Values.engineArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* The groups of worker pods, as JSON. */}}
{{- define "kvferry.groups" -}}
{{ .Values.groups | default (dict "workers" .Values.defaultGroup) | toJson }}
{{- end }}

{{/* The bytes of a Kubernetes quantity, such as 8Gi. */}}
{{- define "kvferry.bytes" -}}
{{- $unit := regexFind "[A-Za-z]+$" (toString .) }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 }}
{{- $binary := 1 }}
{{- range list "Ki" "Mi" "Gi" "Ti" "Pi" }}{{ $binary = mul $binary 1024 }}{{ $_ := set $units . $binary }}{{ end }}
{{- if not (hasKey $units $unit) }}{{ fail (printf "%v is not a number of bytes, such as 8Gi." .) }}{{ end }}
{{- mulf (trimSuffix $unit (toString .) | float64) (get $units $unit) | int64 }}
{{- end }}

{{/* The storage Redis's maxmemory. A rewrite of its files can double its memory, and briefly triples their size. */}}
{{- define "kvferry.storageBytes" -}}
{{- $bytes := div (include "kvferry.bytes" .Values.redis.size) 4 }}
{{- with (.Values.redis.resources.limits | default dict).memory }}
{{- $bytes = min $bytes (div (include "kvferry.bytes" .) 2) }}
{{- end }}
{{- $bytes }}
{{- end }}

{{/* How many workers of a role the groups hold. Takes (list $ ROLE "replicas"|"maxReplicas"). */}}
{{- define "kvferry.workers" -}}
{{- $values := (first .).Values }}{{ $role := index . 1 }}{{ $bound := last . }}{{ $devices := 0 }}
{{- range include "kvferry.groups" (first .) | fromJson }}
{{- if . }}{{ $devices = add $devices (mul (get . $role | default 0) (get . $bound | default .replicas)) }}{{ end }}
{{- end }}
{{- $ranks := int (get $values.tensorParallel $role) }}
{{- if mod $devices $ranks }}
{{- fail (printf "The groups' %s have %d %s devices, which is not a multiple of tensorParallel.%s." $bound $devices $role $role) }}
{{- end }}
{{- div $devices $ranks }}
{{- end }}

{{/* Changes with the keys that the values give, so that pods start again with them. */}}
{{- define "kvferry.checksum" -}}
checksum/settings: {{ toJson . | sha256sum | quote }}
{{- end }}
