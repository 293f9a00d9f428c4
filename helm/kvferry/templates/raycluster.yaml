{{- $count := dict }}
{{- range $role := list "prefill" "decode" }}
{{- $least := include "kvferry.workers" (list $ $role "replicas") | int }}
{{- $_ := set $count $role (dict "least" $least "extra" (sub (include "kvferry.workers" (list $ $role "maxReplicas")) $least)) }}
{{- end }}
{{- if not $count.decode.least }}{{ fail "No group has a replica with a decode device." }}{{ end }}
{{- $scales := or $count.prefill.extra $count.decode.extra }}
{{- if and $scales (not (or .Values.planner.firstTokenMs .Values.planner.perTokenMs)) }}
{{- fail "maxReplicas needs a goal: set planner.firstTokenMs or planner.perTokenMs." }}
{{- end }}
{{- $token := include "kvferry.secretEnv" (list . "RAY_AUTH_TOKEN" "ray-token" false) }}
{{- $checksum := include "kvferry.checksum" (omit .Values.secrets "apiKeys") }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "kvferry.name" . }}
  labels: {{- include "kvferry.selector" . | nindent 4 }}
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: {{ quote .Values.rayVersion }}
  upgradeStrategy: {type: Recreate}
  {{- if $scales }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    idleTimeoutSeconds: {{ int .Values.planner.idlePodSeconds }}
    securityContext: {{- include "kvferry.containerSecurity" . | nindent 6 }}
    env:
      - {name: RAY_AUTH_MODE, value: token}
      {{- $token | nindent 6 }}
  {{- end }}
  headGroupSpec:
    rayStartParams:
      port: "6379"
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "104857600"
      include-dashboard: "false"
      no-monitor: "true"
    template:
      metadata:
        labels: {{- include "kvferry.labels" (list . "head") | nindent 10 }}
        annotations: {{- $checksum | nindent 10 }}
      spec:
        {{- include "kvferry.pod" (list . .Values.head) | nindent 8 }}
        automountServiceAccountToken: {{ not (not $scales) }} # for the autoscaler
        terminationGracePeriodSeconds: {{ add .Values.gateway.drainSeconds 20 }}
        containers:
          - name: head
            command: [python, -m, kvferry.cluster.ray_node, kvferry, serve]
            args:
              {{- include "kvferry.serveArgs" . | nindent 14 }}
              - --ray-address=$(POD_IP):6379
              - --control-port=7000
              - --api-server-count=0
              - --node-groups={{ ternary "gpu" "cpu" .Values.gpu.enabled }}
              {{- range $role, $workers := $count }}
              - --{{ $role }}={{ $workers.least }}
              - --extra-{{ $role }}={{ $workers.extra }}
              {{- $ranks := int (get $.Values.tensorParallel $role) }}
              {{- if gt $ranks 1 }}
              - --{{ $role }}-tensor-parallel-size={{ $ranks }}
              {{- end }}
              {{- end }}
              - --planner-interval={{ .Values.planner.intervalSeconds }}
              - --scale-down-after={{ .Values.planner.scaleDownSeconds }}
            {{- include "kvferry.container" . | nindent 12 }}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              {{- $token | nindent 14 }}
              {{- include "kvferry.serveEnv" . | nindent 14 }}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: control, containerPort: 7000}
            # Worker pods must reach Ray before the supervisor is ready.
            readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 5}
            startupProbe: {tcpSocket: {port: 7000}, periodSeconds: 5, failureThreshold: 120}
            livenessProbe: {tcpSocket: {port: 7000}, periodSeconds: 10, failureThreshold: 6}
            resources: {{ toJson .Values.head.resources }}
        volumes: {{- include "kvferry.volumes" (dict "root" . "sharedMemory" "512Mi") | nindent 10 }}
  workerGroupSpecs:
    {{- range $name, $group := include "kvferry.groups" . | fromJson }}
    {{- if $group }}
    {{- $offer := pick $group "prefill" "decode" }}
    {{- $devices := add ($group.prefill | default 0) ($group.decode | default 0) }}
    {{- $most := $group.maxReplicas | default $group.replicas | int }}
    {{- if not $devices }}{{ fail (printf "groups.%s needs `prefill` or `decode` devices." $name) }}{{ end }}
    {{- if lt $most (int $group.replicas) }}{{ fail (printf "groups.%s.maxReplicas is below its replicas." $name) }}{{ end }}
    {{- $limits := deepCopy $.Values.rdma.resources }}
    {{- if $.Values.gpu.enabled }}{{ $_ := set $limits $.Values.gpu.resource $devices }}{{ end }}
    - groupName: {{ quote $name }}
      replicas: {{ int $group.replicas }}
      minReplicas: {{ int $group.replicas }}
      maxReplicas: {{ $most }}
      rayStartParams:
        num-cpus: "1" # Actors claim none; Ray starts this many processes ahead.
        num-gpus: {{ ternary $devices 0 $.Values.gpu.enabled | quote }}
        resources: {{ toJson $offer | quote | squote }}
        object-store-memory: "104857600"
        node-manager-port: "6380"
      template:
        metadata:
          labels: {{- include "kvferry.labels" (list $ "worker") | nindent 12 }}
          annotations:
            {{- $checksum | nindent 12 }}
            {{- with $.Values.rdma.networks }}
            k8s.v1.cni.cncf.io/networks: {{ quote . }}
            {{- end }}
        spec:
          {{- include "kvferry.pod" (list $ $group) | nindent 10 }}
          automountServiceAccountToken: false
          {{- with $.Values.gpu.runtimeClassName }}
          runtimeClassName: {{ quote . }}
          {{- end }}
          containers:
            - name: worker
              command: [python, -m, kvferry.cluster.ray_node]
              {{- include "kvferry.container" $ | nindent 14 }}
                - {name: RAY_AUTH_MODE, value: token}
                {{- $token | nindent 16 }}
                {{- with $.Values.rdma.ucxNetDevices }}
                - {name: UCX_NET_DEVICES, value: {{ quote . }}}
                {{- end }}
                {{- with $.Values.rdma.ucxTls }}
                - {name: UCX_TLS, value: {{ quote . }}}
                {{- end }}
              # The supervisor watches the workers themselves.
              readinessProbe: {tcpSocket: {port: 6380}, periodSeconds: 5}
              startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 5, failureThreshold: 60}
              livenessProbe: {tcpSocket: {port: 6380}, periodSeconds: 10, failureThreshold: 6}
              resources: {{ merge (dict "limits" $limits) (deepCopy ($group.resources | default dict)) | toJson }}
          volumes: {{- include "kvferry.volumes" (dict "root" $ "sharedMemory" $.Values.sharedMemory "data" $group.diskVolume) | nindent 12 }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "control") | nindent 2 }}
spec:
  selector: {{- include "kvferry.labels" (list . "head") | nindent 4 }}
  publishNotReadyAddresses: true # The head is not ready while its autoscaler container restarts.
  ports: [{name: control, port: 7000}]
