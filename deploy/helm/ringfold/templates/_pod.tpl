{{/* What every pod has in its spec, the test's included. */}}
{{- define "ringfold.podBasics" -}}
automountServiceAccountToken: false
{{- /* A Service named ringfold would otherwise add variables that begin with RINGFOLD_. */}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .Values "serviceAccountName" "nodeSelector" "tolerations" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a name and a Secret's name. A mount of the whole volume follows changes to the Secret. */}}
{{- define "ringfold.secretVolume" -}}
- name: {{ first . }}
  secret:
    secretName: {{ last . | quote }}
    defaultMode: 288 # 0440
{{- end }}

{{/* Takes the root and a role. Gives the program's arguments, as a YAML list. */}}
{{- define "ringfold.arguments" -}}
{{- $v := (first .).Values }}
{{- $serves := eq (last .) "coordinator" }}
{{- $spans := gt (int $v.multiNode.pods) 1 }}
{{- $host := ternary "[::]" $v.listenHost (eq $v.listenHost "::") }}
{{- $options := $v.server }}
{{- if $serves }}
- serve
- --listen={{ $host }}:7465
- --metrics-listen={{ $host }}:9465
{{- if $spans }}
- --join-listen={{ $host }}:7466
- --world-size={{ mul $v.workers $v.multiNode.pods }}
{{- end }}
{{- if $v.drain.handOver }}
{{- /* By the pod's own address, which is where its clients are then sent. */}}
- --hand-over-listen={{ ternary "[$(POD_IP)]" "$(POD_IP)" (eq $v.listenHost "::") }}:7467
- --hand-over-to={{ include "ringfold.name" (first .) }}-replicas.{{ (first .).Release.Namespace }}.svc:7467
{{- end }}
{{- if $v.auth.operatorSecret }}
- --operator-token-file=/etc/ringfold/operators/tokens
{{- end }}
{{- if $v.auth.enabled }}
- --token-file=/etc/ringfold/tokens/tokens
{{- else if not $v.tls.mutual }}
- --allow-unauthenticated
{{- end }}
{{- else }}
{{- $options = pick $options "threads" "memoryLimit" "kernel" "logLevel" "logFormat" }}
- worker
- --join=$(LWS_LEADER_ADDRESS):7466
{{- end }}
{{- if or $serves $v.direct.enabled }}
{{- if $v.tls.enabled }}
- --tls-cert=/etc/ringfold/tls/tls.crt
- --tls-key=/etc/ringfold/tls/tls.key
{{- end }}
{{- if $v.tls.mutual }}
- --tls-client-ca=/etc/ringfold/tls/ca.crt
{{- end }}
{{- end }}
{{- if $v.direct.enabled }}
- --shard-listen={{ $host }}:{{ int $v.direct.port }}
- --advertise=$(POD_IP)
{{- end }}
{{- if or $spans $v.drain.handOver }}
- --join-secret-file=/etc/ringfold/join/secret
{{- end }}
- --backend={{ $v.backend }}
- --workers={{ int $v.workers }}
- --drain-timeout={{ int $v.drain.timeoutSeconds }}
{{- range $key, $value := $options }}
- {{ print "--" (kebabcase $key) "=" (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- range ternary $v.extraArgs $v.extraWorkerArgs $serves }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes the root and a role: coordinator, or worker for a group's other pods. */}}
{{- define "ringfold.pod" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $v := $.Values }}
{{- $serves := eq $role "coordinator" }}
{{- $spans := gt (int $v.multiNode.pods) 1 }}

{{- $hasAddress := or $v.direct.enabled (and $serves $v.drain.handOver) }}
{{- $secrets := dict }}
{{- if and $serves $v.auth.enabled }}{{ $_ := set $secrets "tokens" (include "ringfold.tokenSecret" $) }}{{ end }}
{{- if and $serves $v.auth.operatorSecret }}{{ $_ := set $secrets "operators" $v.auth.operatorSecret }}{{ end }}
{{- if and (or $serves $v.direct.enabled) $v.tls.enabled }}{{ $_ := set $secrets "tls" (include "ringfold.tlsSecret" $) }}{{ end }}
{{- if or $spans $v.drain.handOver }}{{ $_ := set $secrets "join" (include "ringfold.joinSecret" $) }}{{ end }}

{{- $devices := ternary (deepCopy $v.rdma.resources) dict $v.rdma.enabled }}
{{- $env := dict }}
{{- if eq $v.backend "cuda" }}
{{- $_ := set $devices $v.gpuResource $v.workers }}
{{- $_ := set $env "CUDA_CACHE_PATH" "/tmp/cuda" }}
{{- if and $spans $v.multiNode.interface }}{{ $_ := set $env "NCCL_SOCKET_IFNAME" $v.multiNode.interface }}{{ end }}
{{- end }}
{{- range $v.extraEnv }}{{ $_ := unset $env .name }}{{ end }}

{{- $security := deepCopy $v.securityContext }}
{{- if $v.rdma.runAsRoot }}
{{- /* An added capability takes effect only for root. */}}
{{- $added := append (dig "capabilities" "add" list $security) "IPC_LOCK" | uniq }}
{{- $security = mergeOverwrite $security (dict "capabilities" (dict "add" $added)) }}
{{- $_ := set (set $security "runAsNonRoot" false) "runAsUser" 0 }}
{{- end }}

{{- $labels := set (include "ringfold.releaseLabels" $ | fromYaml) "app.kubernetes.io/component" $role -}}
metadata:
  labels: {{- merge $labels $v.podLabels | toYaml | nindent 4 }}
  {{- with $v.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "ringfold.podBasics" $ | nindent 2 }}
  {{- range $key, $value := pick $v "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  securityContext: {{- toYaml $v.podSecurityContext | nindent 4 }}
  terminationGracePeriodSeconds: {{ add $v.drain.delaySeconds $v.drain.timeoutSeconds 5 }}
  containers:
    - name: ringfold
      image: {{ include "ringfold.image" $ | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      args: {{- include "ringfold.arguments" . | trim | nindent 8 }}
      {{- if or $env $v.extraEnv $hasAddress }}
      env:
        {{- if $hasAddress }}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- end }}
        {{- range $name, $value := $env }}
        - {name: {{ $name }}, value: {{ quote $value }}}
        {{- end }}
        {{- range $v.extraEnv }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
      {{- if $serves }}
      ports:
        - {name: grpc, containerPort: 7465}
        - {name: metrics, containerPort: 9465}
        {{- if $spans }}
        - {name: join, containerPort: 7466}
        {{- end }}
        {{- if $v.drain.handOver }}
        - {name: hand-over, containerPort: 7467}
        {{- end }}
      {{- /* The kubelet's gRPC probe has no TLS. Only readiness depends on the workers, since
             restarting a coordinator would not bring a missing one back. */}}
      {{- range $probe, $path := dict "startup" "/healthz" "liveness" "/healthz" "readiness" "/readyz" }}
      {{ $probe }}Probe:
        httpGet: {path: {{ $path }}, port: metrics}
        {{- get $v.probes $probe | toYaml | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with $v.drain.delaySeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int . }}}
      {{- end }}
      resources: {{- mergeOverwrite (deepCopy $v.resources) (dict "limits" $devices) | toYaml | nindent 8 }}
      securityContext: {{- toYaml $security | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
        {{- range $name, $_ := $secrets }}
        - {name: {{ $name }}, mountPath: /etc/ringfold/{{ $name }}, readOnly: true}
        {{- end }}
        {{- range $v.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $v.sharedMemory }}}
    - name: tmp
      emptyDir: {}
    {{- range $name, $secret := $secrets }}
    {{- include "ringfold.secretVolume" (list $name $secret) | nindent 4 }}
    {{- end }}
    {{- range $v.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
