{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ringfold.metadata" (list . (include "ringfold.name" .)) | nindent 2 }}
spec:
  # It counts workers' pods too, since a group that loses any pod stops serving.
  selector: {{- include "ringfold.groupSelector" . | nindent 4 }}
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  {{- if gt (int .Values.multiNode.pods) 1 }}
  # A leader is unready while a worker's pod is replaced. To evict it then would delete the whole
  # group, and the copies from which its contexts were about to be recovered.
  unhealthyPodEvictionPolicy: IfHealthyBudget
  {{- else }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
{{- end }}
