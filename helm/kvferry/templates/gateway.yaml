{{- $name := include "kvferry.name" . }}
{{- $gateway := deepCopy .Values.gateway }}
{{- $labels := include "kvferry.labels" (list . "gateway") }}
{{- if eq .Values.ledger.accessMode "ReadWriteOnce" }}
{{- $together := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (fromYaml $labels)) }}
{{- $_ := merge $gateway (dict "affinity" (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (list $together)))) }}
{{- end }}
{{- $settings := list }}
{{- range compact (list $gateway.tlsSecret $gateway.tenantsSecret) }}
{{- $settings = append $settings (dict "secret" (dict "name" .)) }}
{{- end }}
{{- if .Values.ledger.site }}
{{- $settings = append $settings (dict "configMap" (dict "name" (printf "%s-site" $name))) }}
{{- end }}
{{- $claim := dict "claimName" (.Values.ledger.existingClaim | default (printf "%s-ledger" $name)) }}
{{- $scheme := $gateway.tlsSecret | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "gateway") | nindent 2 }}
spec:
  replicas: {{ int $gateway.replicas }}
  progressDeadlineSeconds: {{ int $gateway.startupSeconds }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "kvferry.checksum" (list .Values.secrets .Values.ledger.site) | nindent 8 }}
    spec:
      {{- include "kvferry.pod" (list . $gateway) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 20 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: gateway
          command: [kvferry, serve]
          args:
            {{- if .Values.redis.bundled }}
            # A tenant's conversations and responses together get half of Redis. A later flag overrides this.
            - --max-stored-mb={{ div (include "kvferry.storageBytes" .) 4194304 | min 1024 | max 1 }}
            {{- end }}
            {{- include "kvferry.serveArgs" . | nindent 12 }}
            - --join={{ $name }}-control:7000
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=8001
            - --api-server-count={{ int $gateway.processes }}
            {{- with .Values.servedModelName }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --ssl-certfile=/etc/kvferry/tls.crt
            - --ssl-keyfile=/etc/kvferry/tls.key
            {{- end }}
            {{- if $gateway.tenantsSecret }}
            - --keys-file=/etc/kvferry/keys.toml
            {{- end }}
            {{- if .Values.ledger.site }}
            - --site=/etc/kvferry/site.toml
            {{- end }}
            {{- with $gateway.otlpTracesEndpoint }}
            - {{ printf "--otlp-traces-endpoint=%s" . | quote }}
            {{- end }}
            {{- range $gateway.args }}
            - {{ quote . }}
            {{- end }}
          {{- include "kvferry.container" . | nindent 10 }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "kvferry.serveEnv" . | nindent 12 }}
            {{- include "kvferry.secretEnv" (list . "KVFERRY_ADMIN_KEY" "admin-key" false) | nindent 12 }}
            {{- include "kvferry.secretEnv" (list . "KVFERRY_API_KEY" "api-keys" true) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # A gateway listens once the workers have started.
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            failureThreshold: {{ div $gateway.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until no proxy sends it new connections
          resources: {{ toJson $gateway.resources }}
      volumes: {{- include "kvferry.volumes" (dict "root" . "sharedMemory" "64Mi" "data" (dict "persistentVolumeClaim" $claim) "settings" $settings) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ int $gateway.service.httpPort }}, targetPort: http}
    - name: grpc
      port: {{ int $gateway.service.grpcPort }}
      targetPort: grpc
      {{- if not $gateway.tlsSecret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
