# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'burnish_progress_timestamp_seconds{run="well"}', values: 0+60x60}
      - {series: 'burnish_progress_timestamp_seconds{run="slow"}', values: 0x60}
      - {series: 'burnish_progress_timestamp_seconds{run="ill"}', values: 0x60}
      - {series: 'burnish_time_step{run="well"}', values: 60x60}
      - {series: 'burnish_time_step{run="slow"}', values: 1500x60}
      - {series: 'burnish_time_step{run="ill"}', values: 60x60}
      - {series: 'burnish_mismatch_prob_error{run="well"}', values: 1.01x30 1.5 1.01x30}
      - {series: 'burnish_mismatch_prob_error{run="ill"}', values: 1.01x20 1.2x40}
      - {series: 'burnish_responses_per_step{run="well"}', values: 100x60}
      - {series: 'burnish_responses_per_step{run="ill"}', values: 100x60}
      - {series: 'burnish_reward_failed{run="well"}', values: 2x60}
      - {series: 'burnish_reward_failed{run="ill"}', values: 0x20 4x40}
      - {series: 'burnish_reward_timed_out{run="well"}', values: 2x60}
      - {series: 'burnish_reward_timed_out{run="ill"}', values: 0x20 4x40}
      - {series: 'burnish_entropy{run="well"}', values: 0.04x60}
      - {series: 'burnish_entropy{run="ill"}', values: 0.8x20 0.01x40}
    alert_rule_test:
      - {eval_time: 25m, alertname: BurnishStalled}
      - {eval_time: 31m, alertname: BurnishMismatch}
      - {eval_time: 25m, alertname: BurnishRewardFailures}
      - {eval_time: 25m, alertname: BurnishEntropyCollapse}
      - eval_time: 45m
        alertname: BurnishStalled
        exp_alerts:
          - exp_labels: {run: ill, severity: critical}
            exp_annotations:
              summary: "ill has finished no step in half an hour, or in five steps' time."
      - eval_time: 45m
        alertname: BurnishMismatch
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations:
              summary: The sampler and the learner of ill disagree by over 5%.
      - eval_time: 45m
        alertname: BurnishRewardFailures
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations:
              summary: The reward of ill fails or runs out of time on over 5% of responses.
      - eval_time: 45m
        alertname: BurnishEntropyCollapse
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations:
              summary: The entropy of ill is under 0.05, and a quarter of what it was.
