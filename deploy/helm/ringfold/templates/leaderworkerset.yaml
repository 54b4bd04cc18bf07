{{- if gt (int .Values.multiNode.pods) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {{- include "ringfold.metadata" (list . (include "ringfold.groupName" .) (.Values.multiNode.labels | default dict)) | nindent 2 }}
  {{- $annotations := deepCopy (.Values.multiNode.annotations | default dict) }}
  {{- with .Values.multiNode.exclusiveTopology }}
  {{- $_ := set $annotations "leaderworkerset.sigs.k8s.io/exclusive-topology" . }}
  {{- end }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # The leader is not ready until its workers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- include "ringfold.rollout" . | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int .Values.multiNode.pods }}
    # A group forms again by itself, so a restart, or the loss of a worker's pod, need not cost the
    # others their nodes. The leader's pod owns them, so its eviction deletes them all regardless.
    restartPolicy: None
    leaderTemplate: {{- include "ringfold.pod" (list . "coordinator") | nindent 6 }}
    workerTemplate: {{- include "ringfold.pod" (list . "worker") | nindent 6 }}
{{- end }}
