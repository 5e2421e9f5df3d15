"""Metric sinks: TensorBoard, W&B, Prometheus and the user's own classes, as listed in ``monitoring.sinks``.

Each sink has two processes. A sidecar (`sidecar`, `delivery`) follows the metrics log and keeps a cursor. It calls the
sink's methods in a worker process (`worker`), which it replaces if the sink raises, hangs or crashes.
"""
