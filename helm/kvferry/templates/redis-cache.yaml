{{- if .Values.redis.bundled }}
{{- $labels := include "kvferry.labels" (list . "redis-cache") }}
{{- $memory := (.Values.redis.cacheResources.limits | default dict).memory | default 0 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "redis-cache") | nindent 2 }}
spec:
  strategy: {type: Recreate} # Two pods would each hold a part of the prefix index.
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvferry.pod" (list . .Values.redis) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Standard input keeps the password out of the process list.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              requirepass "$REDIS_PASSWORD"
              save ""
              maxmemory {{ div (mul (include "kvferry.bytes" $memory) 3) 4 }}
              END
          env: {{- include "kvferry.secretEnv" (list . "REDIS_PASSWORD" "redis-password" false) | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "kvferry.containerSecurity" . | nindent 12 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: 6379}, periodSeconds: 10, failureThreshold: 6}
          resources: {{ toJson .Values.redis.cacheResources }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "redis-cache") | nindent 2 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: redis, port: 6379}]
{{- end }}
