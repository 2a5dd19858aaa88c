groups:
  - name: stormlog
    rules:
      - alert: StormlogFullWithin30Minutes
        # The most room of five minutes is what a step's spikes leave untouched. It must have shrunk
        # twice running, which loading a model or one large batch does not make it do.
        expr: |
          predict_linear(stormlog_headroom_bytes[15m], 30 * 60) < 0
          and
            max_over_time(stormlog_headroom_bytes[5m])
            < max_over_time(stormlog_headroom_bytes[5m] offset 5m) * 0.95
          and
            max_over_time(stormlog_headroom_bytes[5m] offset 5m)
            < max_over_time(stormlog_headroom_bytes[5m] offset 10m) * 0.95
          and
            stormlog_headroom_bytes
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} ({{ $labels.limit }}) will be full within 30 minutes"
          description: "Run `stormlog analyze` on {{ $labels.recording }} to see what grows."
