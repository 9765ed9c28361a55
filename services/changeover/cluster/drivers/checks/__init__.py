"""Health and readiness checks that the cluster service makes itself, for any driver."""
