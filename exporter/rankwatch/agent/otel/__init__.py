"""Pushes metrics and incidents over OTLP. Start reading at ``pusher``.

Only ``exporter`` and the modules that it imports load OpenTelemetry.
"""
