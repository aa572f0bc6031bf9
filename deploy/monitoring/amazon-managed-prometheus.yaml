# A scrape configuration for Amazon Managed Service for Prometheus's collector on EKS.
global:
  scrape_interval: 30s
scrape_configs:
  - job_name: burnish
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_labelpresent_burnish_cluster
          - __meta_kubernetes_pod_container_port_name
        regex: true;training
        action: keep
      - source_labels: [__meta_kubernetes_pod_label_burnish_cluster]
        target_label: burnish_cluster
