"""Guards workloads that their own controllers run: it owns their SLA records and their kills."""
