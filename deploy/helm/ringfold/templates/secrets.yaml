{{- $wanted := dict }}
{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $_ := set $wanted "tokens" (include "ringfold.tokenSecret" .) }}
{{- end }}
{{- if and (or (gt (int .Values.multiNode.pods) 1) .Values.drain.handOver) (not .Values.multiNode.existingSecret) }}
{{- $_ := set $wanted "secret" (include "ringfold.joinSecret" .) }}
{{- end }}
{{- range $key, $name := $wanted }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "ringfold.metadata" (list $ $name) | nindent 2 }}
type: Opaque
data:
  {{- /* An upgrade keeps what the cluster holds, edits included. */}}
  {{ $key }}: {{ lookup "v1" "Secret" $.Release.Namespace $name | dig "data" $key (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
