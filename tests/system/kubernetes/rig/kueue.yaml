apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
leaderElection: {leaderElect: false}
internalCertManagement: {enable: false} # it works only in a pod
webhook: {certDir: /etc/kueue/metrics/certs} # one certificate serves both
featureGates: {VisibilityOnDemand: false} # needs an aggregated API server
integrations: {frameworks: [ray.io/raycluster]}
