apiVersion: v1
kind: ConfigMap
metadata: {name: report-code}
data:
  run.sh: |
    #!/bin/sh
    exec python /opt/report/code/report.py
  report.py: |
    import os, pathlib, ray

    @ray.remote
    def facts():
        title = pathlib.Path("/etc/report/title.txt").read_text()
        logo = pathlib.Path(__file__).with_name("logo.bin").read_bytes()
        pathlib.Path(os.environ["SCRATCH"], "draft").write_text(title)
        paired = os.environ["ENDPOINT"] == os.environ["POD_IP"] + ":9000"
        return title, logo.hex(), os.environ["REGION"], len(os.environ["API_KEY"]), paired, os.environ["POD_IP"] != ""

    print("facts:", *ray.get(facts.remote()))
binaryData:
  logo.bin: AP8K
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: report}
spec:
  entrypoint: /opt/report/code/run.sh
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 2000}
          containers:
          - name: head
            resources: {limits: {cpu: 1, memory: 1536Mi}}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
            env:
            - {name: API_KEY, valueFrom: {secretKeyRef: {name: keys, key: api}}}
            - {name: REGION, valueFrom: {configMapKeyRef: {name: report-settings, key: region}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: ENDPOINT, value: "$(POD_IP):9000"}
            - {name: SCRATCH, value: /scratch}
            volumeMounts:
            - {name: code, mountPath: /opt/report/code}
            - {name: settings, mountPath: /etc/report/title.txt, subPath: title.txt}
            - {name: scratch, mountPath: /scratch}
            - {name: shared-memory, mountPath: /dev/shm}
          volumes:
          - {name: code, configMap: {name: report-code, defaultMode: 0755}}
          - name: settings
            configMap: {name: report-settings, items: [{key: title, path: title.txt}]}
          - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
          - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: report-settings}
data: {title: Été, region: north}
