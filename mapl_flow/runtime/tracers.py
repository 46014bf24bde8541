"""The packages that upload traces. Their threads belong to no run, and their uploads are no side effect."""

TRACERS = (
    *("langsmith", "langfuse", "opentelemetry", "sentry_sdk", "ddtrace", "newrelic", "logfire"),
    *("mlflow", "wandb", "weave", "braintrust", "opik", "posthog"),
)
