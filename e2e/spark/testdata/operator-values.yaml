image: {registry: localhost, repository: spark, tag: latest, pullPolicy: Never}
spark:
  jobNamespaces: [{{ json .Namespace }}]
controller:
  leaderElection: {enable: false}
  uiService: {enable: false}
  # On a busy machine the operator's cache may lag behind the pod that it has just made.
  driverPodCreationGracePeriod: 3m
  tolerations: [{operator: Exists}]
  # Without a request, the JVMs would starve it into failing its probes.
  resources: &resources {requests: {cpu: 250m}}
  volumes:
  - {name: tmp, emptyDir: {}}
  {{- range $i, $dir := .Mounts }}
  - {name: host-{{ $i }}, hostPath: {path: {{ json $dir }}}}
  {{- end }}
  volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- range $i, $dir := .Mounts }}
  - {name: host-{{ $i }}, mountPath: {{ json $dir }}, readOnly: true}
  {{- end }}
webhook:
  timeoutSeconds: 30
  resources: *resources
  leaderElection: {enable: false}
  tolerations: [{operator: Exists}]
