"""The driver's part in guarding Deployments and StatefulSets that changeover does not run."""
