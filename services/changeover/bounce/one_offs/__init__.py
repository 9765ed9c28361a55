"""Commands that are run once, as a version of an app would run: by hand, or before its rollout."""
