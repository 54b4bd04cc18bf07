apiVersion: v1
kind: Service
metadata: {{- include "ringfold.metadata" (list . (include "ringfold.name" .)) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ringfold.coordinatorLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.service.port }}, targetPort: grpc}
---
# Resolves to every ready group, for clients that balance their calls. The metrics are here so that
# a load balancer never exposes them.
apiVersion: v1
kind: Service
{{- $component := dict "app.kubernetes.io/component" "headless" }}
metadata: {{- include "ringfold.metadata" (list . (print (include "ringfold.name" .) "-headless") $component) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "ringfold.coordinatorLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7465, targetPort: grpc}
    - {name: metrics, port: 9465, targetPort: metrics}
{{- if .Values.drain.handOver }}
---
# Leads a stopping group to a ready one. Unlike a DNS record, it drops a stopping pod at once.
apiVersion: v1
kind: Service
metadata: {{- include "ringfold.metadata" (list . (print (include "ringfold.name" .) "-replicas")) | nindent 2 }}
spec:
  selector: {{- include "ringfold.coordinatorLabels" . | nindent 4 }}
  ports:
    - {name: hand-over, port: 7467, targetPort: hand-over}
{{- end }}
