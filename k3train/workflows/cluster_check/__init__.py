"""``k3 doctor --cluster``: a short job that checks a cluster, submitted and supervised as any run is."""
