{{- if eq (int .Values.multiNode.pods) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ringfold.metadata" (list . (include "ringfold.name" .)) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "ringfold.coordinatorLabels" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- include "ringfold.rollout" . | nindent 6 }}
  template: {{- include "ringfold.pod" (list . "coordinator") | nindent 4 }}
{{- end }}
