{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ringfold.metadata" (list . (include "ringfold.name" .)) | nindent 2 }}
spec:
  podSelector: {{- include "ringfold.groupSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- if gt (int .Values.multiNode.pods) 1 }}
    # The ranks listen on ports that are chosen at run time.
    - from:
        - podSelector: {{- include "ringfold.groupSelector" . | nindent 12 }}
    {{- else if .Values.drain.handOver }}
    - ports: [{port: 7467}]
      from:
        - podSelector: {{- include "ringfold.groupSelector" . | nindent 12 }}
    {{- end }}
    - ports:
        - port: 7465
        {{- if .Values.direct.enabled }}
        - {port: {{ int .Values.direct.port }}, endPort: {{ add .Values.direct.port .Values.workers -1 }}}
        {{- end }}
      from:
        - podSelector:
            matchLabels: {{- include "ringfold.releaseLabels" . | nindent 14 }}
              app.kubernetes.io/component: test
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with no peers would admit everybody. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9465}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
