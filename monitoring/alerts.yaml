# Prometheus alert rules. They expect the gateway to be scraped as the job `raygate`, with an operator's token.
groups:
  - name: raygate
    rules:
      - alert: RaygateDown
        expr: absent(up{job="raygate"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Raygate answers its scrape.
          description: Running jobs go on, but none can be submitted or started. Check the server's log and its database.

      - alert: RaygateControllerStalled
        expr: max by (controller) (raygate_controller_lag_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The controller for {{ $labels.controller }} has not got through a pass for over 10 minutes.
          description: If it fails, the server's log says why. If it hangs, restart that replica, which harms no job.

      - alert: RaygateConfigRefused
        expr: max(raygate_config_refused) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica of Raygate has refused a new configuration, and runs on the one before.
          description: The server's log names the mistake, as does `raygate config check FILE`.

      - alert: RaygateFlavorOutage
        expr: max by (queue, flavor) (raygate_flavor_outages) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Flavor {{ $labels.flavor }} cannot take the jobs of queue {{ $labels.queue }}.
          description: "`raygate queue ls` says what is wrong with its back end."

      - alert: RaygateQueueStalled
        expr: max by (queue) (raygate_queue_waiting) > 0 and max by (queue) (raygate_queue_running) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs have waited in queue {{ $labels.queue }} for an hour, and none runs.
          description: "`raygate ls -A --state queued` gives each one's reason."

      - alert: RaygateClustersFailing
        expr: sum by (queue) (increase(raygate_attempts_ended_total{cause=~"cluster_lost|cluster_start"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Attempts in queue {{ $labels.queue }} keep ending because their clusters fail.
          description: "`raygate cluster ls -A` and `raygate kube status` show the clusters and their nodes."

      - alert: RaygateBudgetNearlySpent
        expr: 1 > max by (project) (raygate_budget_spent / raygate_budget_amount) >= 0.8
        labels: {severity: info}
        annotations:
          summary: Project {{ $labels.project }} has spent {{ $value | humanizePercentage }} of its budget.
          description: "`raygate usage --project {{ $labels.project }}` shows on what."

      - alert: RaygateBudgetSpent
        expr: max by (project) (raygate_budget_spent / raygate_budget_amount) >= 1
        labels: {severity: warning}
        annotations:
          summary: Project {{ $labels.project }} has spent its budget, so its new jobs wait.
          description: They start in the next period, or once its `budget.amount` is raised.

      - alert: RaygateStorageNearlyFull
        expr: max by (project) (raygate_storage_used_bytes / raygate_storage_limit_bytes) >= 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Project {{ $labels.project }} keeps {{ $value | humanizePercentage }} of its storage limit.
          description: Past the limit, its uploads are refused and its new jobs wait.

      - alert: RaygateScheduleProblem
        expr: max by (project, schedule) (raygate_schedule_problem) > 0
        labels: {severity: warning}
        annotations:
          summary: Schedule {{ $labels.schedule }} of project {{ $labels.project }} cannot submit its job.
          description: "`raygate schedule ls --project {{ $labels.project }}` says why."

      - alert: RaygateNoticesDelayed
        expr: max by (project, channel) (raygate_notice_delay_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: A notice for channel {{ $labels.channel }} of project {{ $labels.project }} is over 30 minutes late.
          description: "`raygate channel ls --project {{ $labels.project }}` gives the problem."
