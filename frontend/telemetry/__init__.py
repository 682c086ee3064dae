"""What a frontend measures and reports: statistics, metrics, traces, a log line and a status."""
