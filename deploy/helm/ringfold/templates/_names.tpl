{{/* At most 40 characters, since a LeaderWorkerSet adds suffixes and a StatefulSet allows 52. */}}
{{- define "ringfold.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (and (contains "ringfold" $name) (regexMatch "^[a-z]" $name)) }}
{{- $name = print "ringfold-" $name }}
{{- end }}
{{- if gt (len $name) 40 }}
{{- $name = print (trunc 33 $name) "-" (sha256sum $name | trunc 6) }}
{{- end }}
{{- .Values.fullnameOverride | default $name }}
{{- end }}

{{/* The LeaderWorkerSet controller makes a Service of the set's name, so ours cannot have it. */}}
{{- define "ringfold.groupName" -}}
{{ include "ringfold.name" . }}-group
{{- end }}

{{- define "ringfold.host" -}}
{{ include "ringfold.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "ringfold.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "ringfold.name" .) "-tokens") }}
{{- end }}

{{- define "ringfold.joinSecret" -}}
{{ .Values.multiNode.existingSecret | default (print (include "ringfold.name" .) "-join") }}
{{- end }}

{{- define "ringfold.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "ringfold.name" .) "-tls") }}
{{- end }}

{{- define "ringfold.clientSecret" -}}
{{ .Values.tls.existingClientSecret | default (print (include "ringfold.name" .) "-client") }}
{{- end }}

{{- define "ringfold.image" -}}
{{- $variant := .Values.backend }}
{{- if .Values.rdma.enabled }}{{ $variant = print $variant "-rdma" }}{{ end }}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default (print $.Chart.AppVersion "-" $variant) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ringfold.releaseLabels" -}}
app.kubernetes.io/name: ringfold
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ringfold.labels" -}}
{{ include "ringfold.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root, the object's name and, if there are any, the user's labels for it. */}}
{{- define "ringfold.metadata" -}}
{{- $ := first . }}
{{- $labels := include "ringfold.labels" $ | fromYaml }}
{{- range slice . 2 }}{{ $labels = merge $labels . }}{{ end -}}
name: {{ index . 1 | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- toYaml $labels | nindent 2 }}
{{- end }}

{{- define "ringfold.coordinatorLabels" -}}
{{ include "ringfold.releaseLabels" . }}
app.kubernetes.io/component: coordinator
{{- end }}

{{/* Selects every pod of every group. */}}
{{- define "ringfold.groupSelector" -}}
matchLabels: {{- include "ringfold.releaseLabels" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [coordinator, worker]}
{{- end }}

{{/* The value rollout, with auto decided. */}}
{{- define "ringfold.rollout" -}}
{{- $rollout := deepCopy .Values.rollout }}
{{- if eq (toString $rollout.maxUnavailable) "auto" }}
{{- $_ := set $rollout "maxUnavailable" (ternary 1 0 (gt (int .Values.multiNode.pods) 1)) }}
{{- end }}
{{- toYaml $rollout }}
{{- end }}
