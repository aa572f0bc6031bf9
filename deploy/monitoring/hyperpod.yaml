# A patch for the ObservabilityConfig of HyperPod's add-on. It replaces the list: keep your own in it.
# The target is NAME-metrics.NAMESPACE, of the cluster file.
spec:
  customServiceScrapeTargets:
    - target: burnish-metrics.default.svc.cluster.local:9464
      metricsPath: /metrics
      scrapeInterval: 30
