"""What a user is told about each RayJob field that is ignored or refused."""

_OURS = "Raygate sets up the cluster's connections and its own submitter"
_IDLE = "the profile's idle_timeout decides when a cluster goes"
_FLAVOR = "the queue's flavors decide where pods run"
PROFILE = "the profile decides this"
PRIVILEGE = (
    "a job cannot give itself privileges; remove it, and if the job needs it, have an operator set it in the "
    "profile's kubernetes.pod_template"
)

# The fields that can be ignored without changing what the job does, each with the reason that users are given.
IGNORED = {
    key: why
    for why, keys in {
        _OURS: "submissionMode submitterConfig managedBy authOptions headService headServiceAnnotations serviceType "
        "ports dashboard-host dashboard-port port metrics-export-port block disable-usage-stats include-dashboard "
        "node-ip-address enableIngress ingressOptions livenessProbe readinessProbe startupProbe restartPolicy",
        _IDLE: "shutdownAfterJobFinishes ttlSecondsAfterFinished deletionStrategy deletionPolicy",
        _FLAVOR: "nodeSelector tolerations affinity topologySpreadConstraints schedulerName priorityClassName",
        PROFILE: "imagePullPolicy imagePullSecrets autoscalerOptions idleTimeoutSeconds upgradeStrategy scaleStrategy "
        "terminationGracePeriodSeconds object-store-memory ephemeral-storage priority historyServerOptions "
        "automountServiceAccountToken enableServiceLinks fsGroupChangePolicy",
        "Raygate stops the job before it removes the pods": "preStop",
        "the image decides the version of Ray": "rayVersion",
        "the project decides the namespace": "namespace",
        "Raygate makes the objects; for the job's own notes use spec.metadata": "metadata labels annotations",
    }.items()
    for key in keys.split()
}
# Advice for the refusals that are common. Any other field is refused too.
REFUSED = {
    key: why
    for why, keys in {
        PRIVILEGE: "hostNetwork hostPID hostIPC runtimeClassName",
        "only Ray runs in a pod; remove it, and do that work in the image or at the start of the entrypoint, or have "
        "an operator add it to the profile's kubernetes.pod_template": "initContainers postStart command args",
        "remove it; when a head is lost, Raygate makes a new cluster for the apps, or for a job that has a "
        "backoffLimit": "gcsFaultToleranceOptions",
        "remove it, and start the entrypoint with `cd FOLDER &&`; for an app, set PYTHONPATH": "workingDir",
    }.items()
    for key in keys.split()
}
