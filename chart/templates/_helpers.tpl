{{- define "raygate.name" -}}
{{- ternary .Release.Name (printf "%s-raygate" .Release.Name) (contains "raygate" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* Each cluster's NetworkPolicy knows the gateway by the first of these. */}}
{{- define "raygate.selector" -}}
app.kubernetes.io/name: raygate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "raygate.labels" -}}
{{ include "raygate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The configuration as given, with the settings that the chart decides. */}}
{{- define "raygate.config" -}}
{{- $config := required "set config to the gateway's configuration, as with --set-file config=gateway.yaml" .Values.config -}}
{{- if kindIs "string" $config }}{{ $config = fromYaml $config }}{{ else }}{{ $config = deepCopy $config }}{{ end -}}
{{- if $config.Error }}{{ fail (printf "config is not valid YAML: %s" $config.Error) }}{{ end -}}
{{- if not $config.backends }}{{ fail "config needs a kuberay or an attached back end under backends" }}{{ end -}}
{{- $server := $config.server | default dict -}}
{{- $url := printf "%s://%s.%s.svc:%v%s" (ternary "http" "https" (empty $server.tls)) (include "raygate.name" .) .Release.Namespace .Values.service.port ($server.path_prefix | default "") -}}
{{- $server = mergeOverwrite (dict "public_url" $url) $server (dict "host" "0.0.0.0" "port" 8266) -}}
{{- if .Values.keySecret }}{{ $_ := set $server "key_file" "/etc/raygate-key/secret-key" }}{{ end -}}
{{- toYaml (set $config "server" $server) -}}
{{- end }}

{{/* Not empty if the data folder holds nothing that must last. */}}
{{- define "raygate.stateless" -}}
{{- $server := (include "raygate.config" . | fromYaml).server -}}
{{- if and (or .Values.databaseSecret $server.database) $server.key_file $server.blobs }}true{{ end -}}
{{- end }}

{{- define "raygate.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "raygate.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* A Role and its binding. Takes root, namespace, purpose and rules. */}}
{{- define "raygate.role" }}
{{- $name := printf "%s:%s:%s" .root.Release.Namespace (include "raygate.name" .root) .purpose }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" $name "labels" (include "raygate.labels" .root | fromYaml) }}
{{- if .namespace }}{{ $_ := set $metadata "namespace" .namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
{{ include "raygate.subjects" .root }}
{{- end }}

{{/* It creates Secrets and cannot read any. */}}
{{- define "raygate.projectRules" -}}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [create, get, list, watch, delete]}
- {apiGroups: [""], resources: [pods, events], verbs: [list, watch]}
- {apiGroups: [""], resources: [services, namespaces], verbs: [get]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [list]}
{{- range (include "raygate.config" . | fromYaml).profiles }}
{{- if dig "kubernetes" "tls_issuer" "" (. | default dict) }}
- {apiGroups: [cert-manager.io], resources: [certificates], verbs: [create, delete]}
{{- break }}
{{- end }}
{{- end }}
{{- end }}
