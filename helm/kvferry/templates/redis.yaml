{{- if .Values.redis.bundled }}
{{- $labels := include "kvferry.labels" (list . "redis") }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvferry.metadata" (list . "redis") | nindent 2 }}
spec:
  serviceName: {{ include "kvferry.name" . }}-redis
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
          command: [sh, -c, {{ .Files.Get "files/start-storage.sh" | toJson }}]
          env:
            - {name: DATA_DIR, value: /data}
            - {name: REDIS_PORT, value: "6379"}
            - {name: MAX_MEMORY_BYTES, value: {{ include "kvferry.storageBytes" . | quote }}}
            {{- include "kvferry.secretEnv" (list . "REDIS_PASSWORD" "redis-password" false) | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "kvferry.containerSecurity" . | nindent 12 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: 6379}, periodSeconds: 10, failureThreshold: 6}
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.redis.size }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "redis") | nindent 2 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: redis, port: 6379}]
{{- end }}
