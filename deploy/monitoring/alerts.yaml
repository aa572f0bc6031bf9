# Prometheus rules for a run's `monitor.port`. alerts.test.yaml holds their tests.
groups:
  - name: burnish
    rules:
      - alert: BurnishStalled
        expr: |
          time() - burnish_progress_timestamp_seconds > 1800
          unless time() - burnish_progress_timestamp_seconds < 5 * burnish_time_step
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has finished no step in half an hour, or in five steps' time."

      - alert: BurnishMismatch
        expr: burnish_mismatch_prob_error > 1.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The sampler and the learner of {{ $labels.run }} disagree by over 5%."

      - alert: BurnishRewardFailures
        expr: (burnish_reward_failed + burnish_reward_timed_out) / burnish_responses_per_step > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The reward of {{ $labels.run }} fails or runs out of time on over 5% of responses."

      - alert: BurnishEntropyCollapse
        expr: burnish_entropy < 0.05 and burnish_entropy < 0.25 * max_over_time(burnish_entropy[1d])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The entropy of {{ $labels.run }} is under 0.05, and a quarter of what it was."
