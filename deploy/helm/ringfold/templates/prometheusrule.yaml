{{- if .Values.prometheusRule.enabled }}
{{- $name := include "ringfold.name" . }}
{{- $scope := printf "namespace=%q, job=%q" .Release.Namespace $name }}
{{- $rules := list }}
{{- range $alert, $rule := .Files.Get "alerts.yaml" | fromYaml }}
{{- $settings := get $.Values.prometheusRule.alerts $alert | default dict }}
{{- if $settings.enabled }}
{{- $expr := $rule.expr | replace "$scope" $scope | replace "$threshold" (toJson $settings.threshold) }}
{{- $labels := dict "severity" $settings.severity "namespace" $.Release.Namespace "job" $name }}
{{- $annotations := pick $rule "summary" "description" }}
{{- with $.Values.prometheusRule.runbookUrl }}
{{- $_ := set $annotations "runbook_url" (print . "#" (lower $alert)) }}
{{- end }}
{{- $rules = append $rules (dict "alert" $alert "expr" $expr "for" $settings.for "labels" $labels "annotations" $annotations) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "ringfold.metadata" (list . $name .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    - name: ringfold
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
