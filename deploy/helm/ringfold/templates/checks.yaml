{{- /* Refuses combinations of values, which the schema could not explain as well. */}}
{{- with .Values }}
{{- if and .tls.mutual (not .tls.enabled) }}
{{- fail "tls.mutual needs tls.enabled" }}
{{- end }}
{{- if and .tls.mutual .tls.existingSecret (not .tls.existingClientSecret) }}
{{- fail "tls.mutual with tls.existingSecret needs tls.existingClientSecret: the chart cannot sign for your authority" }}
{{- end }}
{{- if and (or .tls.existingClientSecret .tls.serverName) (not .tls.existingSecret) }}
{{- fail "tls.existingClientSecret and tls.serverName need tls.existingSecret" }}
{{- end }}
{{- if and (or .tls.extraNames .tls.extraAddresses) .tls.existingSecret }}
{{- fail "tls.extraNames and tls.extraAddresses cannot be added to the certificate in tls.existingSecret" }}
{{- end }}
{{- if and .server.threads (ne .backend "cpu") }}
{{- fail "server.threads needs backend: cpu" }}
{{- end }}
{{- if and (ne (.server.kernel | default "auto") "auto") (ne .backend "cuda") }}
{{- fail "server.kernel needs backend: cuda" }}
{{- end }}
{{- if gt (mul .workers .multiNode.pods) 4096 }}
{{- fail "workers times multiNode.pods is above 4096, the most that a group can have" }}
{{- end }}
{{- if and .rdma.enabled (not .rdma.resources) }}
{{- fail "rdma.enabled needs rdma.resources, such as {rdma/hca_shared_devices_a: 1}" }}
{{- end }}
{{- if and .rdma.enabled (ne .backend "cuda") }}
{{- fail "rdma.enabled needs backend: cuda" }}
{{- end }}
{{- if and .rdma.runAsRoot (not .rdma.enabled) }}
{{- fail "rdma.runAsRoot needs rdma.enabled" }}
{{- end }}
{{- if or (hasKey (.resources.limits | default dict) .gpuResource) (hasKey (.resources.requests | default dict) .gpuResource) }}
{{- fail (printf "leave %s out of resources: with backend: cuda, a pod asks for one GPU for each of its workers" .gpuResource) }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and (eq .backend "cuda") (eq (int .workers) 1) (gt (int .multiNode.pods) 1) (not .multiNode.allowOneGpuPods) }}
{{- fail "with workers: 1 each pod has one GPU, and pods do not share NVLink: set workers to a node's GPUs or, if that is one, set multiNode.allowOneGpuPods" }}
{{- end }}
{{- if and .auth.operatorSecret (not .auth.enabled) (not .tls.mutual) }}
{{- fail "auth.operatorSecret needs auth.enabled or tls.mutual: without them every caller sees every call" }}
{{- end }}
{{- $rollout := include "ringfold.rollout" $ | fromYaml }}
{{- if regexMatch "^0%?,0%?$" (printf "%v,%v" $rollout.maxSurge $rollout.maxUnavailable) }}
{{- fail "rollout.maxSurge and rollout.maxUnavailable are both 0, so no group could be replaced" }}
{{- end }}
{{- end }}
