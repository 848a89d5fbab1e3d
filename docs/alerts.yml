# Prometheus rules for `spillway metrics`. See watching.md.
groups:
  - name: spillway
    rules:
      - alert: JobIsSpilling
        # An idle job that has yielded its memory to a neighbour is doing as it should.
        expr: spillway_spilled_bytes > 0 unless (spillway_busy == 0 and spillway_yielded_bytes > 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Process {{ $labels.pid }} has {{ $value | humanize1024 }}B of its GPU memory on the host
          description: >-
            Work on that memory can be many times slower. On {{ $labels.instance }},
            `spillway snapshot {{ $labels.pid }}` writes a report, and `spillway show` says why.
