"""The sink that pushes metrics and incidents over OTLP.

Only ``exporter`` and the modules that it imports load OpenTelemetry.
"""

from rankwatch.agent.sinks.otlp.pusher import OtlpPusher

__all__ = ["OtlpPusher"]
