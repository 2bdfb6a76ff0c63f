groups:
  - name: muster
    rules:
      - alert: MusterGatewayDown
        expr: up{job="muster"} == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."
      - alert: MusterRequestsFail
        expr: |
          sum by (model) (rate(muster_requests_total{outcome="failed"}[5m]))
            / sum by (model) (rate(muster_requests_total[5m])) > 0.05
        for: 5m
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail. See `muster status`."
      - alert: MusterRequestsWait
        expr: sum by (model) (muster_queued_requests) > 0
        for: 15m
        annotations:
          summary: "Requests for {{ $labels.model }} keep waiting. Add a machine or a replica."
      - alert: MusterWorkersCrash
        expr: sum by (model) (increase(muster_failovers_total{reason="worker_lost"}[10m])) > 0
        for: 20m
        annotations:
          summary: "Workers of {{ $labels.model }} keep being lost. `muster models list` says why."
